"""Runs each contract test through the official SDK, on every entry point, streaming and non-streaming."""

import asyncio
import socket
import threading
from contextlib import ExitStack

import anthropic
import httpx2
import pytest
import uvicorn

import compactd
from compactd.gateway import create_app
from tests.support.fake_upstream import FakeUpstream
from tests.support.gateway import EDITING_BETA, ON_DEMAND_BETA, SIGNING_KEY, THRESHOLD_BETA, wait_until

UPSTREAM_KIND_BY_SURFACE = {"chat": "openai", "messages": "anthropic", "wrap": "anthropic"}


def pytest_generate_tests(metafunc):
    if "surface" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("on")
        metafunc.parametrize("surface", marker.args if marker else list(UPSTREAM_KIND_BY_SURFACE))
    if "streamed" in metafunc.fixturenames:
        metafunc.parametrize("streamed", [False, True], ids=["non_streaming", "streamed"])


class AppHost:
    """A session-wide HTTP server that mounts each test's gateway apps under unique path prefixes."""

    def __init__(self):
        self.apps = []
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.server = uvicorn.Server(
            uvicorn.Config(self, http="h11", lifespan="off", log_level="error", interface="asgi3")
        )
        self.loop = asyncio.new_event_loop()
        serve_coroutine = self.server.serve([listener])
        self.thread = threading.Thread(
            target=self.loop.run_until_complete, args=[serve_coroutine], daemon=True
        )
        self.thread.start()
        wait_until(lambda: self.server.started)

    async def __call__(self, scope, receive, send):
        app_index = scope["path"].split("/")[1]
        await self.apps[int(app_index)]({**scope, "root_path": f"/{app_index}"}, receive, send)

    def mount_app(self, app, stack):
        lifespan = app.lifespan_context(app)
        self._run_coroutine(lifespan.__aenter__())
        stack.callback(lambda: self._run_coroutine(lifespan.__aexit__(None, None, None)))
        self.apps.append(app)
        return f"{self.url}/{len(self.apps) - 1}"

    def _run_coroutine(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()


@pytest.fixture(scope="session")
def app_host():
    host = AppHost()
    yield host
    host.server.should_exit = True
    host.thread.join()


class ContractClient:
    def __init__(self, client, upstream, streamed):
        self.client, self.upstream, self.streamed = client, upstream, streamed

    @property
    def last_request(self):
        return self.upstream.requests[-1]

    def send_request(self, messages, *betas, **fields):
        """Return the reply as a dict. `betas` defaults to the beta headers that `fields` require."""
        default_betas = [THRESHOLD_BETA, EDITING_BETA] if "context_management" in fields else [ON_DEMAND_BETA]
        arguments = {
            "model": fields.pop("model", "test-model"),
            "max_tokens": fields.pop("max_tokens", 1024),
            "messages": messages,
            "betas": [beta for beta in betas if beta] if betas else default_betas,
            "extra_body": fields,
            "timeout": 60,
        }
        if not self.streamed:
            return self.client.beta.messages.create(**arguments).to_dict(mode="json")
        with self.client.beta.messages.stream(**arguments) as stream:
            return stream.get_final_message().to_dict(mode="json", warnings=False)

    def request_summary(self, messages, *betas, instructions=None, **fields):
        return self.send_request(
            messages, *betas, compaction={"type": "summarize", "instructions": instructions}, **fields
        )

    def request_compaction_block(self, messages, *betas, **fields):
        (block,) = self.request_summary(messages, *betas, **fields)["content"]
        return block

    def stream_events(self, messages, *betas, **fields):
        request = {"model": "test-model", "max_tokens": 1024, "messages": messages, "betas": list(betas)}
        with self.client.beta.messages.create(**request, stream=True, extra_body=fields) as stream:
            return [event.to_dict() for event in stream]

    def count_tokens(self, messages, *betas, **fields):
        token_count = self.client.beta.messages.count_tokens(
            model="test-model", messages=messages, betas=list(betas), extra_body=fields
        )
        return token_count.to_dict()

    def get_rejection_error(self, messages, *betas, **fields):
        """Return the `error` object of a 400 response, and assert that the upstream was not called."""
        request_count = len(self.upstream.requests) if self.upstream else 0
        with pytest.raises(anthropic.BadRequestError) as raised:
            self.send_request(messages, *betas, **fields)
        assert request_count == (len(self.upstream.requests) if self.upstream else 0)
        error = raised.value.body["error"]
        assert error["type"] == "invalid_request_error"
        return error

    def get_error_code(self, messages, *betas, **fields):
        return self.get_rejection_error(messages, *betas, **fields).get("details", {}).get("error_code")


@pytest.fixture
def contract_client_factory(app_host, surface, monkeypatch):
    """Yield a `ContractClient` factory. `window` configures the upstream, and `options` compactd."""
    monkeypatch.setenv("COMPACTD_SIGNING_KEYS", SIGNING_KEY)
    with ExitStack() as stack:

        def connect_client(
            window=None,
            *,
            flavor=None,
            count_tokens=None,
            has_upstream=True,
            configured_window=None,
            **options,
        ):
            kind = UPSTREAM_KIND_BY_SURFACE[surface]
            upstream = None
            if has_upstream:
                upstream = stack.enter_context(FakeUpstream(kind, window, flavor, count_tokens))
            if configured_window:
                options["window"] = configured_window
            if surface == "wrap":
                url = upstream.url
            else:
                app = create_app(upstream=upstream and upstream.url, api=kind, **options)
                url = app_host.mount_app(app, stack)
            http_client = httpx2.Client(verify=False, trust_env=False)
            client = anthropic.Anthropic(
                base_url=url, api_key="caller-key", max_retries=0, http_client=http_client
            )
            stack.enter_context(client)
            return ContractClient(
                compactd.wrap(client, **options) if surface == "wrap" else client, upstream, False
            )

        yield connect_client


@pytest.fixture
def api_factory(contract_client_factory, streamed):
    """Return a factory like `contract_client_factory` whose clients stream if `streamed` is true."""

    def make_client(*arguments, **options):
        api = contract_client_factory(*arguments, **options)
        api.streamed = streamed
        return api

    return make_client


@pytest.fixture
def api(api_factory):
    return api_factory(min_trigger=100)
