"""Converts between a Responses client's tools and the function tools that every upstream supports."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from typing import Any, NamedTuple

from compactd.errors import ApiError
from compactd.history.messages import Json, omit_keys

TOOL_SEARCH = "tool_search"

_MAX_NAME_CHARS = 64
_ALIAS_DIGEST_CHARS = 8
_VALID_NAME = re.compile(rf"[a-zA-Z0-9_-]{{1,{_MAX_NAME_CHARS}}}")
_INVALID_NAME_CHAR = re.compile(r"[^a-zA-Z0-9_-]")
_DEFAULT_NAMESPACE = "functions"
_MAX_TOOL_LOOKUPS = 1_000_000
_MAX_NAMESPACE_DESCRIPTION_CHARS = 2000
_CUSTOM_TOOL_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}


class ClientTool(NamedTuple):
    """A client-executed tool: its definition and its namespace, if any."""

    definition: Json
    namespace: Json | None = None

    @property
    def key(self) -> tuple[str | None, str]:
        """The namespace and name that identify the tool to the client."""
        return self.namespace["name"] if self.namespace else None, self.definition.get("name") or TOOL_SEARCH

    def build_tools_entry(self) -> Json:
        """Build a `tools` entry that contains only this tool."""
        return {**self.namespace, "tools": [self.definition]} if self.namespace else self.definition

    def build_messages_tool(self, name: str) -> Json:
        """Build the equivalent Messages tool with the given `name`."""
        tool = self.definition
        namespace_description = (self.namespace or {}).get("description") or ""
        texts = [namespace_description[:_MAX_NAMESPACE_DESCRIPTION_CHARS], tool.get("description")]
        schema = tool.get("parameters") or {"type": "object", "properties": {}}
        if tool["type"] == "custom":
            schema = _CUSTOM_TOOL_SCHEMA
            match tool.get("format"):
                case {"syntax": syntax, "definition": grammar}:
                    texts.append(f"The text in `input` must match this {syntax} grammar:\n{grammar}")
        function = {"name": name, "description": "\n\n".join(filter(None, texts)), "input_schema": schema}
        return {**function, "strict": True} if tool.get("strict") else function


class ToolTable:
    """The tools of one request, each with a unique upstream name."""

    def __init__(self) -> None:
        self.by_name: dict[str, ClientTool] = {}
        self.hosted: list[tuple[str, Json]] = []
        """The path and definition of each tool that only a Responses upstream can execute."""
        self._names: dict[tuple[str | None, str], str] = {}
        self._used_names: set[str] = set()
        self._removed_names: set[str] = set()
        self._lookup_count = 0

    def __copy__(self) -> "ToolTable":
        table = ToolTable()
        vars(table).update({name: copy(value) for name, value in vars(self).items()})
        return table

    def add_tools(self, tools: Any, path: str) -> None:
        """Add `tools`, replacing those with the same name. Raise `TypeError` for a malformed tool."""
        for index, tool in enumerate(tools):
            for member in iter_client_tools(tool):
                name = self.get_upstream_name(*member.key)
                self.by_name[name] = member
                self._removed_names.discard(name)
            # Codex enables web search by default, so rejecting it would fail every Codex request.
            if not is_client_tool(tool) and not tool["type"].startswith("web_search"):
                self.hosted.append((f"{path}.{index}", tool))

    def apply_configuration_update(self, change: Json) -> list[Json]:
        """Remove the tools that the `configuration_update` `change` disables, and return those it adds."""
        entries = [*(change.get("replace") or ()), *(change.get("add") or ())]
        added_tools = [entry["definition"] for entry in entries if entry.get("definition")]
        referenced_names = [
            name
            for entry in entries
            if entry.get("reference")
            for name in self.resolve_reference(entry["reference"])
        ]
        if change.get("replace") is not None:
            self._removed_names.update(self._scan_tools())
        for reference in change.get("remove") or ():
            self._removed_names.update(self.resolve_reference(reference))
        return [
            *added_tools,
            *(mark_tool_loaded(self.by_name[name].build_tools_entry()) for name in referenced_names),
        ]

    def is_tool_available(self, tool: Json) -> bool:
        """Return whether any member of the `tools` entry `tool` has not been removed."""
        names = [self.get_upstream_name(*member.key) for member in iter_client_tools(tool)]
        return not names or not self._removed_names.issuperset(names)

    def get_upstream_name(self, namespace: str | None, name: str) -> str:
        """Return the unique upstream name for `namespace` and `name`, even if the tool was removed."""
        if cached_name := self._names.get((namespace, name)):
            return cached_name
        upstream_name = (
            name if namespace in (None, _DEFAULT_NAMESPACE) else f"{str(namespace).rstrip('_')}__{name}"
        )
        if upstream_name in self._used_names or (namespace and not _VALID_NAME.fullmatch(upstream_name)):
            digest = hashlib.sha256(repr((namespace, name)).encode()).hexdigest()[:_ALIAS_DIGEST_CHARS]
            upstream_name = f"{_INVALID_NAME_CHAR.sub('_', upstream_name)}_{digest}"[-_MAX_NAME_CHARS:]
        self._names[namespace, name] = upstream_name
        self._used_names.add(upstream_name)
        return upstream_name

    def resolve_reference(self, reference: Json) -> list[str]:
        """Return the upstream names for `reference`, which identifies one tool or a namespace."""
        if reference["type"] == "namespace":
            return [name for name, tool in self._scan_tools().items() if tool.key[0] == reference["name"]]
        return [
            self.get_upstream_name(reference.get("namespace"), reference.get("name") or reference["type"])
        ]

    def _scan_tools(self) -> dict[str, ClientTool]:
        """Return all tools. Raise `ApiError` if the cumulative lookup count exceeds `_MAX_TOOL_LOOKUPS`."""
        self._lookup_count += len(self.by_name)
        if self._lookup_count > _MAX_TOOL_LOOKUPS:
            raise ApiError(
                400,
                f"tools: replacements and namespace references exceed {_MAX_TOOL_LOOKUPS:,} tool lookups.",
            )
        return self.by_name

    def format_search_result(self, tools: list[Json]) -> str:
        """Format the tool result text for a tool search that returned `tools`."""
        names = [self.get_upstream_name(*member.key) for tool in tools for member in iter_client_tools(tool)]
        return f"These tools are now available: {', '.join(names)}" if names else "No tools were found."

    def build_messages_tools(self) -> list[Json]:
        """Build the Messages tools. Deferred tools are omitted only if a tool search is available."""
        can_search = any(tool.definition["type"] == TOOL_SEARCH for tool in self.by_name.values())
        return [
            tool.build_messages_tool(name)
            for name, tool in self.by_name.items()
            if name not in self._removed_names and not (can_search and tool.definition.get("defer_loading"))
        ]


def iter_client_tools(tool: Json) -> Iterator[ClientTool]:
    """Yield the client-executed tools in the `tools` entry `tool`."""
    namespace = tool if tool["type"] == "namespace" else None
    for definition in filter(is_client_tool, namespace["tools"] if namespace else [tool]):
        if definition["type"] == "namespace" or not isinstance(definition.get("parameters") or {}, dict):
            raise TypeError
        for part in (definition, namespace or definition):
            name = part.get("name") or (TOOL_SEARCH if part["type"] == TOOL_SEARCH else None)
            if not isinstance(name, str) or not isinstance(part.get("description") or "", str):
                raise TypeError
        yield ClientTool(definition, namespace)


def mark_tool_loaded(tool: Json) -> Json:
    """Return the `tools` entry `tool` without `defer_loading`, as after a tool search."""
    if tool["type"] == "namespace":
        return {**tool, "tools": [mark_tool_loaded(member) for member in tool["tools"]]}
    return omit_keys(tool, "defer_loading")


def merge_tools(tools: list[Json]) -> list[Json]:
    """Deduplicate `tools` by name. The last definition takes precedence, and namespaces are merged."""
    definitions_by_key = defaultdict(list)
    for tool in tools:
        definitions_by_key[str((tool["type"], tool.get("name"), tool.get("server_label")))].append(tool)
    return [
        {
            **definitions[-1],
            "tools": merge_tools([member for tool in definitions for member in tool["tools"]]),
        }
        if definitions[-1]["type"] == "namespace"
        else definitions[-1]
        for definitions in definitions_by_key.values()
    ]


def is_client_tool(tool: Json) -> bool:
    """Return whether the client executes `tool`, so that it can be translated to function tools."""
    if tool["type"] == TOOL_SEARCH:
        return tool.get("execution") == "client"
    return tool["type"] in ("function", "custom", "namespace")
