"""Types and helper functions shared by the modules that launch each agent CLI."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

from compactd.errors import CompactdError
from compactd.history.messages import Json
from compactd.runtime.settings import Settings
from compactd.search import RECALL_TOOL

# With this context window configured, an agent CLI never triggers its built-in compaction.
LARGE_WINDOW_TOKENS = 1_000_000


@dataclass(frozen=True, slots=True)
class GatewayAddress:
    """The connection details and settings of a private gateway."""

    url: str
    token: str = field(repr=False)
    settings: Settings
    directory: Path
    """A temporary directory that only the user can read. It is deleted when the agent exits."""

    def build_headers(self, endpoint: str | None = None) -> dict[str, str]:
        """Return the headers that authenticate a request and select `endpoint` as its upstream."""
        headers = {"compactd-token": self.token}
        if endpoint:
            headers["compactd-upstream"] = endpoint
        return headers

    def write_private_file(self, name: str, text: str) -> Path:
        """Write `text` to the private file `name`, which keeps secrets out of the command line."""
        (self.directory / name).write_text(text, encoding="utf-8")
        return self.directory / name

    def list_models(self) -> list[str]:
        """Return the value of `--model` if it is set, otherwise the upstream's model names."""
        if self.settings.model:
            return [self.settings.model]
        from urllib.request import ProxyHandler, Request, build_opener

        request = Request(f"{self.url}/v1/models?limit=1000", headers=self.build_headers())
        try:
            with build_opener(ProxyHandler({})).open(request) as response:
                names = [model["id"] for model in json.load(response)["data"]]
        except OSError:
            names = []
        if not names:
            raise CompactdError(
                f"Upstream {self.settings.upstream} returned no models. "
                "Check that it is running, or pass --model."
            )
        return names


@dataclass(frozen=True, slots=True)
class Launch:
    """The arguments and additional environment variables of an agent CLI process."""

    arguments: list[str]
    env: dict[str, str] = field(repr=False)


def build_python_command(name: str) -> list[str]:
    """Return the command that runs module `name` without importing from the working directory."""
    return [sys.executable, "-P", "-m", name]


def build_javascript_module(*names: str, **constants: object) -> str:
    """Return a JavaScript module that defines `constants` and includes the files `names` in `scripts/`."""
    constants |= {"HOOK": build_python_command("compactd.agents.hook"), "TOOL": RECALL_TOOL}
    lines = [f"const {name} = {json.dumps(value)};\n" for name, value in constants.items()]
    texts = [(Path(__file__).parent / "scripts" / name).read_text(encoding="utf-8") for name in names]
    return "\n".join(["".join(lines), *texts])


def extract_option(arguments: list[str], *names: str) -> tuple[list[str], list[str]]:
    """Split `arguments` into the values of the option with aliases `names` and all other arguments."""
    values, other_arguments = [], []
    remaining = iter(arguments)
    for argument in remaining:
        name, separator, value = argument.partition("=")
        if argument == "--":
            other_arguments += [argument, *remaining]
        elif name in names:
            values.append(value if separator else next(remaining, ""))
        else:
            other_arguments.append(argument)
    return values, other_arguments


def read_config_file(path: Path) -> str:
    """Return the contents of the configuration file `path`, or an empty string if it is missing."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except (OSError, UnicodeError) as error:
        raise CompactdError(f"Cannot read {path}: {error}") from error


def parse_json_object(text: str, source: object) -> Json:
    """Parse `text` as a JSON object, which is empty if `text` is blank. Errors are attributed to `source`."""
    try:
        value = json.loads(text.strip() or "{}")
    except ValueError as error:
        raise CompactdError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CompactdError(f"{source} must contain a JSON object, got {type(value).__name__}.")
    return value
