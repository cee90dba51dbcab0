"""Runs a real `compactd serve` process on a free loopback port."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import anthropic
import httpx2

from tests.support.processes import ForkedProcess

SIGNING_KEY = "a-signing-key-for-tests-0123456789abcdef"
ON_DEMAND_BETA = "compact-2026-09-04"
THRESHOLD_BETA = "compact-2026-01-12"
EDITING_BETA = "context-management-2025-06-27"


class Gateway:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        self.url = wait_until(self._parse_listen_url)
        self.http = httpx2.Client(base_url=self.url, timeout=120, trust_env=False, verify=False)
        self.http.get("/healthz").raise_for_status()
        self.client = self.make_client("caller-key")

    def _parse_listen_url(self):
        assert self.process.poll() is None, self.log
        match = re.search(r"listening on (\S+)\n", self.log)
        return match and match[1]

    @property
    def log(self):
        return self._log_path.read_text()

    def make_client(self, key, **options):
        return anthropic.Anthropic(base_url=self.url, api_key=key, **{"max_retries": 0, **options})

    def post(self, body, *betas, path="/v1/messages", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.http.post(path, json=body, headers={"anthropic-beta": ",".join(betas), **headers})

    def get_metric(self, name, **labels):
        """Return the sum of the samples of metric `name` that match `labels`."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_until(condition, seconds=30):
    """Poll `condition` and return its first truthy result. Fail after a timeout of `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Condition not met within {seconds} seconds"
        time.sleep(0.01)
    return result


@contextmanager
def start_gateway(upstream=None, *arguments, env=None, prepare=None, forked=True):
    """Yield a running `Gateway`, and fail the test if it logs an unexpected exception.

    A None value in `env` unsets that environment variable. `prepare`, a function from `timeouts`, runs in
    the gateway process before startup. `forked=False` starts a new interpreter, as in production.
    """
    upstream_arguments = ["--upstream", upstream.url, "--api", upstream.kind] if upstream else []
    command = ["-m", "compactd", "serve", "--port", "0", *upstream_arguments, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as directory:
        process_env = {
            **os.environ,
            "COMPACTD_HOME": directory,
            "COMPACTD_SIGNING_KEYS": SIGNING_KEY,
            **(env or {}),
        }
        process_env = {name: str(value) for name, value in process_env.items() if value is not None}
        log_path = Path(directory, "log")
        with log_path.open("w") as log:
            if forked:
                process = ForkedProcess(
                    command, [os.devnull, log_path, log_path], process_env, prepare=prepare
                )
            else:
                process = subprocess.Popen(
                    [sys.executable, *command], env=process_env, stdout=log, stderr=log
                )
        try:
            gateway = Gateway(process, log_path)
            with closing(gateway.http), gateway.client:
                yield gateway
            assert not re.search("Unexpected|Traceback", gateway.log), gateway.log
        finally:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
