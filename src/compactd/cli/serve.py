"""The `compactd serve` command."""

import os
import tempfile
from contextlib import ExitStack
from typing import Annotated

from typer import Context

from compactd.cli import options
from compactd.cli.console import print_stderr
from compactd.cli.options import DEFAULTS, build_flag, build_option
from compactd.runtime.settings import Settings


def serve_gateway(
    context: Context,
    host: Annotated[str | None, build_option("ADDRESS", "Address to listen on.", DEFAULTS.host)] = None,
    port: Annotated[
        int | None, build_option("PORT", "Port to listen on. 0 selects an unused port.", DEFAULTS.port)
    ] = None,
    workers: Annotated[int | None, build_option("N", "Number of worker processes.", DEFAULTS.workers)] = None,
    budget: Annotated[
        int | None,
        build_option("TOKENS", "Maximum size of a summary.", "4096, or up to 8192 in automatic compaction"),
    ] = None,
    min_trigger: Annotated[
        int | None, build_option("TOKENS", "Minimum trigger that a client can request.", DEFAULTS.min_trigger)
    ] = None,
    ahead: Annotated[
        bool | None, build_flag("Precompute summaries in the background.", DEFAULTS.ahead)
    ] = None,
    auto: Annotated[
        bool | None, build_flag("Compact for clients that do not request compaction.", DEFAULTS.auto)
    ] = None,
    recall: Annotated[
        bool | None,
        build_flag(
            "After an automatic compaction, add relevant passages and a search tool.", DEFAULTS.recall
        ),
    ] = None,
    trigger: Annotated[
        int | None, build_option("TOKENS", "Input size that triggers automatic compaction.", DEFAULTS.trigger)
    ] = None,
    keep_turns: Annotated[
        int | None,
        build_option(
            "N",
            "Number of latest assistant messages that automatic compaction retains verbatim.",
            "as many as fit --keep-tokens",
        ),
    ] = None,
    keep_tokens: Annotated[
        int | None,
        build_option(
            "TOKENS",
            "Size of the working set and the recent turns after an automatic compaction.",
            "scales with the trigger, up to 40000",
        ),
    ] = None,
    store: Annotated[
        str | None,
        build_option(
            "URL", "Database URL or SQLite file for the summary cache.", "compactd.db in COMPACTD_HOME"
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, build_option("NAME", "Additional Host header value to accept. Repeatable.")
    ] = None,
    max_requests: Annotated[
        int | None, build_option("N", "Maximum concurrent requests per worker.", DEFAULTS.max_requests)
    ] = None,
    max_tool_changes: Annotated[
        int | None, build_option("N", "Maximum tool changes per compaction block.", DEFAULTS.max_tool_changes)
    ] = None,
    keep_thinking: Annotated[
        list[str] | None,
        build_option(
            "MODEL=N", "Turns that clear_thinking retains by default for MODEL: a number or all. Repeatable."
        ),
    ] = None,
    upstream: options.UpstreamUrl = None,
    api: options.Api = None,
    model: options.Model = None,
    summary_model: options.SummaryModel = None,
    summarizer: options.Summarizer = None,
    record: options.Record = None,
    window: options.Window = None,
    timeout: options.Timeout = None,
    max_passes: options.MaxPasses = None,
) -> None:
    """Run the gateway, which adds compaction to the Anthropic and OpenAI APIs.

    Each option has an environment variable, such as COMPACTD_MIN_TRIGGER for --min-trigger.
    """
    from compactd.gateway.app import Gateway
    from compactd.runtime import asgi_server

    settings = Settings.from_options_and_env(
        {name: None if value in ((), []) else value for name, value in context.params.items()}
    )
    # Validate the settings and create the signing key once, before the workers start.
    Gateway(settings)
    listener, url = asgi_server.create_listener(settings.host, settings.port)
    os.environ.update(settings.to_env())
    print_stderr(_format_startup_message(settings, url))
    with ExitStack() as stack:
        if settings.workers > 1:
            metrics_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="compactd-metrics-"))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_directory
        asgi_server.serve_app("compactd.gateway.app:create_worker_app", listener, settings.workers)


def _format_startup_message(settings: Settings, url: str) -> str:
    upstream_line = "No upstream: only compaction requests are handled. Set one with --upstream URL."
    if settings.upstream:
        upstream_line = f"Upstream: {settings.upstream} ({settings.api} API)"
    return (
        f"compactd is listening on {url}\n{upstream_line}\nClient configuration:\n"
        f'  anthropic.Anthropic(base_url="{url}")\n  export ANTHROPIC_BASE_URL={url}\n'
        f'  openai.OpenAI(base_url="{url}/v1")'
    )
