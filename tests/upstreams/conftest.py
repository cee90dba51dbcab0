import contextlib
import itertools
from types import SimpleNamespace

import pytest

from tests.support.fake_upstream import FakeUpstream
from tests.support.gateway import start_gateway


@pytest.fixture(scope="package")
def flavor_servers_factory():
    """Yield a function that returns the shared fake upstream and gateway for a `flavor`."""
    servers_by_flavor = {}
    model_names = (f"model-{number}" for number in itertools.count())

    def start_flavor_servers(flavor):
        if flavor not in servers_by_flavor:
            kind = "anthropic" if flavor == "anthropic" else "openai"
            upstream = stack.enter_context(FakeUpstream(kind, window=20_000, flavor=flavor))
            servers_by_flavor[flavor] = upstream, stack.enter_context(start_gateway(upstream))
        upstream, gateway = servers_by_flavor[flavor]
        # A unique model name isolates each test from state that the gateway caches per model.
        model = next(model_names)

        def request_reply(messages="Hello", stream=False, **fields):
            messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
            fields = {"model": model, "max_tokens": 2000, "messages": messages, **fields}
            if not stream:
                return gateway.client.beta.messages.create(**fields)
            with gateway.client.beta.messages.stream(**fields) as events:
                return events.get_final_message()

        return SimpleNamespace(
            upstream=upstream, gateway=gateway, client=gateway.client, request_reply=request_reply
        )

    with contextlib.ExitStack() as stack:
        yield start_flavor_servers
