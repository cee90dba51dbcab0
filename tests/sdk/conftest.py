import pytest

import compactd
from tests.sdk.support import SdkFactory, start_event_loop
from tests.support.fake_upstream import FakeUpstream
from tests.support.postgres import postgres_url, store_url  # noqa: F401


@pytest.fixture
def upstream():
    with FakeUpstream("anthropic") as fake_upstream:
        yield fake_upstream


@pytest.fixture(params=["sync", "async"])
def sdk_factory(request):
    if request.param == "sync":
        yield SdkFactory()
    else:
        with start_event_loop() as loop:
            yield SdkFactory(loop)


@pytest.fixture
def client(upstream, sdk_factory):
    return compactd.wrap(sdk_factory.make_client(upstream.url), budget=300)


@pytest.fixture
def sync_client(upstream):
    return compactd.wrap(SdkFactory().make_client(upstream.url), budget=300)
