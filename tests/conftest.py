"""Suite-wide configuration: environment isolation, parallelism and garbage collection."""

import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Runs before any fixture or child process, so that no test uses the developer's keys, settings or proxy.
for name in list(os.environ):
    if name.startswith(("ANTHROPIC_", "OPENAI_", "COMPACTD_")):
        del os.environ[name]
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,localhost,::1"
# Tests use no TLS, but each new HTTP client would load the entire CA bundle. A certificate directory is
# read lazily.
os.environ.pop("SSL_CERT_FILE", None)
os.environ["SSL_CERT_DIR"] = str(Path(__file__).parent)
# Without bytecode files, every interpreter that a test starts would recompile compactd.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_xdist_auto_num_workers(config):
    """Run the full suite in parallel, and explicit paths in one process, which starts faster."""
    if config.args_source == pytest.Config.ArgsSource.ARGS:
        return 0
    # One more worker than cores, because tests also block on I/O.
    return min((os.cpu_count() or 1) + 1, 8)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Disable garbage collection during imports, to avoid repeated traversal of large libraries."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    """Skip browser tests unless `TEST_BROWSER` is set. They take a fifth of the suite's run time."""
    if "browser" in item.fixturenames and not os.environ.get("TEST_BROWSER"):
        pytest.skip("needs TEST_BROWSER=1, which .ci/setup/browser.sh sets")


@pytest.fixture(autouse=True)
def compactd_home(tmp_path, monkeypatch):
    """Set `COMPACTD_HOME` to a new directory for each test, and return its path."""
    directory = tmp_path / "home"
    monkeypatch.setenv("COMPACTD_HOME", str(directory))
    return directory
