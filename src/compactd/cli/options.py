"""Options shared by several commands. A value of None defers to the option's environment variable."""

from typing import Annotated

from typer import Option

from compactd.runtime.settings import Settings

DEFAULTS = Settings()

_UPSTREAM_PANEL = "Upstream (set COMPACTD_UPSTREAM_KEY to its API key)"


def build_option(metavar: str, help_text: str, default: object = None, panel: str | None = None) -> object:
    """Return a Typer option whose help shows `default`, which `Settings` applies rather than Typer."""
    show_default = False if default is None else str(default)
    return Option(metavar=metavar, help=help_text, show_default=show_default, rich_help_panel=panel)


def build_flag(help_text: str, default: bool) -> object:
    """Return a `--name/--no-name` flag whose help shows `default`."""
    return Option(help=help_text, show_default="on" if default else "off")


def _build_upstream_option(metavar: str, help_text: str, default: object = None) -> object:
    return build_option(metavar, help_text, default, _UPSTREAM_PANEL)


Budget = Annotated[int | None, build_option("TOKENS", "Maximum size of a summary.", DEFAULTS.base_budget)]
UpstreamUrl = Annotated[
    str | None, _build_upstream_option("URL", "Base URL of the upstream, such as http://localhost:11434/v1.")
]
Api = Annotated[
    str | None,
    _build_upstream_option(
        "API", "API of the upstream: openai (Chat Completions), responses or anthropic.", DEFAULTS.api
    ),
]
Model = Annotated[
    str | None, _build_upstream_option("NAME", "Model to use instead of the one in the request.")
]
SummaryModel = Annotated[
    str | None, _build_upstream_option("NAME", "Separate model on the same upstream for LLM summaries.")
]
Summarizer = Annotated[
    str | None,
    _build_upstream_option(
        "MODE", "Summary method: model (LLM summary) or extractive (record only).", DEFAULTS.summarizer
    ),
]
Record = Annotated[
    str | None,
    _build_upstream_option(
        "MODE",
        "When to add the record to an LLM summary: always, never or auto (unless instructions are set).",
        DEFAULTS.record,
    ),
]
Window = Annotated[
    int | None,
    _build_upstream_option("TOKENS", "Context window of every model.", "reported by the upstream"),
]
Timeout = Annotated[
    float | None, _build_upstream_option("SECONDS", "Read timeout for upstream requests.", DEFAULTS.timeout)
]
MaxPasses = Annotated[
    int | None, _build_upstream_option("N", "Maximum number of model calls per summary.", DEFAULTS.max_passes)
]
