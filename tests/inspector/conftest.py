"""Fixtures that write input files and run the CLI in the test process."""

import json
import sys
from dataclasses import dataclass
from itertools import count

import pytest

from compactd.cli import main


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def stdout_json(self):
        return json.loads(self.stdout)


@pytest.fixture
def file_factory(tmp_path):
    """Return a function that writes bytes, text or JSON to a new file with a space and Hangul in its name."""
    file_numbers = count()

    def write_file(content):
        text = content if isinstance(content, (str, bytes)) else json.dumps(content)
        path = tmp_path / f"대화 {next(file_numbers)}.json"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_file


@pytest.fixture
def cli_runner(file_factory, capsys, monkeypatch):
    """Return a function that runs the CLI in-process. JSON or bytes arguments are passed as files."""

    def run_command(*arguments):
        argv = [
            str(file_factory(argument) if isinstance(argument, (dict, list, bytes)) else argument)
            for argument in arguments
        ]
        monkeypatch.setattr(sys, "argv", ["compactd", *argv])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CliResult(exit_info.value.code, *capsys.readouterr())

    return run_command
