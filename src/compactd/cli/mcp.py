"""The `compactd mcp` command."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from compactd.cli.arguments import load_conversation
from compactd.cli.recall import Budget
from compactd.errors import CompactdError
from compactd.formats.caller_log import Caller, find_caller_log
from compactd.formats.json_values import describe_skipped_lines
from compactd.formats.unknown_text import quote_name
from compactd.history.messages import Json
from compactd.runtime.recall_function import build_search_index
from compactd.search import DEFAULT_BUDGET, RECALL_TOOL, run_recall_tool


def run_mcp_server(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="FILE",
            help="Conversation file to search.",
            show_default="the calling agent's log",
            dir_okay=False,
        ),
    ] = None,
    budget: Budget = DEFAULT_BUDGET,
) -> None:
    """Run an MCP server over stdio that provides the recall tool."""
    if not find_spec("mcp"):
        raise CompactdError("This command requires the `mcp` extra of compactd, which installs the MCP SDK.")
    if str(file) == "-":
        raise CompactdError("FILE cannot be -, because MCP uses stdin. Pass a file path.")

    def search_conversation(arguments: Json, caller: Caller) -> list[str]:
        # Reload on every call, since the log grows and the caller may have switched sessions.
        conversation = load_conversation(str(file or find_caller_log(caller, Path.cwd())), whole_log=True)
        passages = run_recall_tool(build_search_index(conversation), arguments, budget)
        return [passages, *describe_skipped_lines(conversation.skipped_lines)]

    asyncio.run(_serve_stdio(search_conversation))


async def _serve_stdio(search_conversation: Callable[[Json, Caller], list[str]]) -> None:
    from mcp import MCPError, types
    from mcp.server import Server
    from mcp.server.stdio import stdio_server

    annotations = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
    tool = types.Tool(**RECALL_TOOL, annotations=annotations)

    async def list_tools(_context: Any, _params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[tool])

    async def call_tool(context: Any, call: types.CallToolRequestParams) -> types.CallToolResult:
        if call.name != tool.name:
            raise MCPError(
                types.INVALID_PARAMS, f"Unknown tool {quote_name(call.name)}; expected `{tool.name}`."
            )
        arguments = call.arguments or {}
        client = context.session.client_params
        caller = Caller(
            client.client_info.name if client else "", str(arguments.get("query", "")), call.meta or {}
        )
        try:
            texts = await asyncio.to_thread(search_conversation, arguments, caller)
            is_error = False
        except CompactdError as error:
            texts = [str(error)]
            is_error = True
        return types.CallToolResult(
            content=[types.TextContent(text=text) for text in texts], is_error=is_error
        )

    server = Server("compactd", version=version("compactd"), on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as (read_stream, write_stream):
        await server.run(read_stream, write_stream, server.create_initialization_options())
