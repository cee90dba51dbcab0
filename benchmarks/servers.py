"""Starts the servers that the benchmarks measure, all on loopback."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, closing
from http.client import HTTPConnection
from pathlib import Path

import aiohttp
import msgspec
import psutil

API_KEY = "sk-benchmark-dummy-key"
BETAS = "compact-2026-01-12,compact-2026-09-04,context-management-2025-06-27"
HEADERS = {"content-type": "application/json", "x-api-key": API_KEY, "anthropic-beta": BETAS}
STARTUP_TIMEOUT_SECONDS = 180
POLL_INTERVAL_SECONDS = 0.02
LITELLM_OFFLINE_FEATURES = (
    "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS BLOG_POSTS POLICY_TEMPLATES AUTOROUTER_PRESETS WHATS_NEW"
)


class Server:
    def __init__(self, process, url, http_session):
        self.process = psutil.Process(process.pid)
        self.url = url
        self.http_session = http_session
        self.start_seconds = 0.0

    def _list_process_tree(self):
        return [self.process, *self.process.children(recursive=True)]

    def get_cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._list_process_tree())

    def get_rss_megabytes(self):
        return sum(process.memory_info().rss for process in self._list_process_tree()) / 2**20

    def get_peak_rss_megabytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def open_request(self, data, path="/v1/messages"):
        return self.http_session.post(self.url + path, data=aiohttp.BytesPayload(data), headers=HEADERS)

    async def post_request(self, body, path="/v1/messages"):
        async with self.open_request(
            body if isinstance(body, bytes) else msgspec.json.encode(body), path
        ) as response:
            data = await response.read()
        if response.status != 200 or b"event: error" in data:
            raise SystemExit(f"{self.url} returned status {response.status}: {data[:500]}")
        return data

    def post_request_blocking(self, data):
        """Send `data` synchronously. Call it in a thread, so that a large body blocks no measurement."""
        with closing(HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/v1/messages", data, HEADERS)
            if (response := connection.getresponse()).status != 200:
                raise SystemExit(response.read())

    async def set_config(self, **config):
        await self.post_request(config, "/configure")


@asynccontextmanager
async def _start_server(build_command, ready_path, env=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    inherited_env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("ANTHROPIC_", "OPENAI_", "COMPACTD_"))
    }
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w") as log:
        env = {**inherited_env, "COMPACTD_HOME": directory, **(env or {})}
        start_time = time.perf_counter()
        command = list(map(str, build_command(port, Path(directory))))
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=directory)
        try:
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http_session:
                server = Server(process, f"http://127.0.0.1:{port}", http_session)
                while not await _is_url_reachable(http_session, server.url + ready_path):
                    if (
                        process.poll() is not None
                        or time.perf_counter() > start_time + STARTUP_TIMEOUT_SECONDS
                    ):
                        raise SystemExit(f"{command[0]} did not start:\n{Path(log.name).read_text()}")
                    await asyncio.sleep(POLL_INTERVAL_SECONDS)
                server.start_seconds = time.perf_counter() - start_time
                yield server
        finally:
            process.terminate()
            process.wait()


async def _is_url_reachable(http_session, url):
    try:
        async with http_session.get(url):
            return True
    except aiohttp.ClientError:
        return False


def start_fake_upstream():
    return _start_server(
        lambda port, _: [sys.executable, Path(__file__).with_name("fake_upstream.py"), port], "/"
    )


def start_compactd(upstream, *options, api="openai"):
    base_path = "" if api == "anthropic" else "/v1"
    upstream_options = ["--upstream", upstream.url + base_path, "--api", api] if upstream else []
    return _start_server(
        lambda port, _: [
            sys.executable,
            "-m",
            "compactd",
            "serve",
            "--port",
            port,
            *upstream_options,
            *options,
        ],
        "/healthz",
    )


def start_cliff(executable, upstream, threshold):
    options = [
        "--anthropic-upstream",
        upstream.url,
        "--openai-upstream",
        upstream.url,
        "--threshold",
        threshold,
    ]
    return _start_server(
        lambda port, _: [
            Path(executable).absolute(),
            "serve",
            "--host",
            "127.0.0.1",
            "--port",
            port,
            *options,
        ],
        "/",
    )


def start_litellm(executable, upstream):
    route = {"model": "hosted_vllm/model", "api_base": f"{upstream.url}/v1", "api_key": "none"}
    settings = {"master_key": API_KEY, "context_management_summary_model": "model"}
    config = {"model_list": [{"model_name": "model", "litellm_params": route}], "general_settings": settings}

    def build_command(port, directory):
        (directory / "config.yaml").write_text(json.dumps(config))
        return [Path(executable).absolute(), "--config", "config.yaml", "--host", "127.0.0.1", "--port", port]

    offline_env = {f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_OFFLINE_FEATURES.split()}
    return _start_server(build_command, "/health/liveliness", offline_env)
