"""Computes the active tools from `tools`, a compaction block's `tool_changes` and later tool changes."""

from collections.abc import Iterator

from compactd.history.messages import (
    TOOL_CHANGE_TYPES,
    Json,
    get_blocks,
    iter_blocks,
    omit_keys,
    omit_nulls,
)

_CLIENT_TOOL_TYPE_PREFIXES = ("custom", "bash_2", "text_editor_2", "computer_", "memory_")


def has_built_in_tools(body: Json) -> bool:
    """Return whether `body` has tools whose definitions the upstream supplies."""
    return bool(body.get("mcp_servers")) or any(
        tool.get("type") not in (None, "custom") for tool in body.get("tools", ())
    )


def has_server_tools(body: Json) -> bool:
    """Return whether `body` has tools that the upstream may execute, including tools of unknown types."""
    tool_types = (tool.get("type") or "custom" for tool in body.get("tools", ()))
    return bool(body.get("mcp_servers")) or not all(
        tool_type.startswith(_CLIENT_TOOL_TYPE_PREFIXES) for tool_type in tool_types
    )


def iter_tool_changes(messages: list[Json]) -> Iterator[Json]:
    """Yield each tool addition and removal in `messages`, including those in compaction blocks."""
    for block in iter_blocks(messages):
        if block["type"] in TOOL_CHANGE_TYPES:
            yield block
        elif block["type"] == "compaction":
            yield from block.get("tool_changes") or ()


def get_changed_tool_name(change: Json) -> str | None:
    """Return the name of the tool that `change` adds or removes, or `None` for an MCP server's tool."""
    target = change["tool"]
    if target["type"] == "tool_definition":
        target = target["definition"]
    elif target["type"] != "tool_reference":
        return None
    name: str | None = target.get("name")
    return name


class ToolSet:
    """The active tools after the tool changes in `messages` are applied to `tools`."""

    def __init__(self, tools: list[Json] | None, messages: list[Json]) -> None:
        self._declared = {tool["name"]: tool for tool in tools or () if tool.get("name")}
        self._unnamed = [tool for tool in tools or () if not tool.get("name")]
        self._initially_active = {
            name for name, tool in self._declared.items() if not tool.get("defer_loading")
        }
        self._active = set(self._initially_active)
        self._defined: dict[str, Json] = {}
        self._mcp_changes: dict[tuple[str | None, ...], Json] = {}
        for change in iter_tool_changes(messages):
            self.apply_tool_change(change)

    def has_tool(self, name: str) -> bool:
        """Return whether a tool called `name` is declared in `tools` or defined inline."""
        return name in self._declared or name in self._defined

    def apply_tool_change(self, change: Json) -> None:
        """Apply the tool addition or removal `change`."""
        name = get_changed_tool_name(change)
        target = change["tool"]
        if name is None:
            key = (target["type"], target.get("server_name"), target.get("name"))
            self._mcp_changes.pop(key, None)
            self._mcp_changes[key] = {"type": change["type"], "tool": omit_nulls(target)}
        elif change["type"] == "tool_removal":
            self._active.discard(name)
        else:
            self._active.add(name)
            if target["type"] == "tool_definition":
                self._defined[name] = omit_keys(omit_nulls(target["definition"]), "cache_control")

    def get_active_tools(self, extra_names: frozenset[str]) -> list[Json]:
        """Return the definitions of the active tools and of the tools in `extra_names`."""
        tools = {**self._declared, **self._defined}
        active = self._active | extra_names
        named_tools = [omit_keys(tool, "defer_loading") for name, tool in tools.items() if name in active]
        return named_tools + self._unnamed

    def compute_net_changes(self) -> list[Json]:
        """Return the minimal list of changes that transforms the request's `tools` into the active set."""
        changes = []
        for name in {**self._declared, **self._defined}:
            reference = {"type": "tool_reference", "name": name}
            if name in self._active and name in self._defined:
                target = {"type": "tool_definition", "definition": self._defined[name]}
                changes.append({"type": "tool_addition", "tool": target})
            elif name in self._active and name not in self._initially_active:
                changes.append({"type": "tool_addition", "tool": reference})
            elif name in self._initially_active and name not in self._active:
                changes.append({"type": "tool_removal", "tool": reference})
        return changes + list(self._mcp_changes.values())


def resolve_system_messages(body: Json) -> Json:
    """Return `body` with tool changes and `clear_at` applied, for an upstream that supports neither."""
    messages = body["messages"]
    has_deferred_tools = any(tool.get("defer_loading") for tool in body.get("tools") or ())
    if not has_deferred_tools and all(message["role"] != "system" for message in messages):
        return body
    last_user_index = max(
        (index for index, message in enumerate(messages) if message["role"] == "user"), default=0
    )
    resolved = []
    for index, message in enumerate(messages):
        if message["role"] == "system":
            is_cleared = message.get("clear_at") == "next_user_message" and index < last_user_index
            content = [block for block in get_blocks(message) if _should_retain_block(block, is_cleared)]
            if content or message.get("output_config"):
                resolved.append({**omit_keys(message, "clear_at"), "content": content})
        else:
            resolved.append(message)
    tools = ToolSet(body.get("tools"), messages).get_active_tools(extra_names=find_loaded_tools(messages))
    if not tools and (body.get("tool_choice") or {}).get("type") in ("auto", "none"):
        body = omit_keys(body, "tool_choice")
    return {**omit_keys(body, "tools"), "messages": resolved, **({"tools": tools} if tools else {})}


def _should_retain_block(block: Json, is_cleared: bool) -> bool:
    """Return whether `block` remains in a resolved system message. Only MCP tool changes remain.

    Other blocks remain unless the message `is_cleared`.
    """
    return get_changed_tool_name(block) is None if block["type"] in TOOL_CHANGE_TYPES else not is_cleared


def find_loaded_tools(messages: list[Json]) -> frozenset[str]:
    """Return the names of the deferred tools that a client or server tool search loaded in `messages`."""
    result_blocks: list[Json] = []
    for block in iter_blocks(messages):
        if block["type"] == "tool_result" and isinstance(block.get("content"), list):
            result_blocks += block["content"]
        elif block["type"] == "tool_search_tool_result":
            match block.get("content"):
                case {"tool_references": list(references)}:
                    result_blocks += [reference for reference in references if isinstance(reference, dict)]
    return frozenset(
        str(part.get("tool_name")) for part in result_blocks if part.get("type") == "tool_reference"
    )
