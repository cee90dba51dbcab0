"""Runs Python programs in child processes, forked from a server that has already imported compactd.

Imports in a new interpreter take far longer than most tests. Tests of interpreter startup, exit or
memory use `subprocess` instead.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

_PACKAGE = Path(find_spec("compactd").origin).parent
_MODULES = [
    ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(_PACKAGE.rglob("*.py"))
    if path.stem != "__main__"
]
# compactd imports these lazily. Each child also imports pytest, because it is the main module.
_LIBRARIES = [
    "pytest",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
    "sqlite3",
    "typer.rich_utils",
    "uvicorn.lifespan.on",
    "uvicorn.loops.auto",
    "uvicorn.protocols.http.h11_impl",
    "uvloop",
]
_FORK_CONTEXT = multiprocessing.get_context("forkserver")
_FORK_CONTEXT.set_forkserver_preload([*_MODULES, *_LIBRARIES])


class ForkedProcess:
    """Runs `python -m MODULE`, `python -c CODE` or `python SCRIPT`, with a `subprocess.Popen` interface.

    `streams` contains the paths of stdin, stdout and stderr. `prepare` runs first in the child process.
    """

    def __init__(self, arguments, streams, env=None, cwd=None, prepare=None):
        self.args = [str(argument) for argument in arguments]
        process_env = dict(os.environ if env is None else env)
        self._process = _FORK_CONTEXT.Process(
            target=_run_child_process, args=[self.args, streams, process_env, cwd, prepare]
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, signal_number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run_python(*arguments, stdin="", env=None, cwd=None):
    """Run a `ForkedProcess` to completion and return a `subprocess.CompletedProcess`."""
    with tempfile.TemporaryDirectory() as directory:
        streams = [Path(directory, name) for name in ("stdin", "stdout", "stderr")]
        streams[0].write_text(stdin, encoding="utf-8")
        process = ForkedProcess(arguments, streams, env, cwd)
        try:
            exit_code = process.wait(120)
        finally:
            process.kill()
        output = [path.read_text(encoding="utf-8") for path in streams[1:]]
        return subprocess.CompletedProcess(process.args, exit_code, *output)


def run_compactd(*arguments, **options):
    """Run the `compactd` command to completion. `options` are passed to `run_python`."""
    return run_python("-m", "compactd", *arguments, **options)


def _run_child_process(arguments, streams, process_env, cwd, prepare):
    # Otherwise garbage collection traverses every inherited object and triggers copy-on-write.
    gc.freeze()
    append_flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    for descriptor, path in enumerate(streams):
        os.dup2(os.open(path, append_flags if descriptor else os.O_RDONLY), descriptor)
    sys.stdin = open(0, encoding="utf-8")  # noqa: SIM115
    os.environ.clear()
    os.environ.update(process_env)
    if cwd:
        os.chdir(cwd)
    if prepare:
        prepare()
    match arguments:
        case ["-m", module, *remaining_arguments]:
            sys.argv = ["-m", *remaining_arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *remaining_arguments]:
            sys.argv = ["-c", *remaining_arguments]
            exec(code, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")
