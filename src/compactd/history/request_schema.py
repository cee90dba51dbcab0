"""Defines the schema of the request fields that compactd reads. The upstream validates other fields."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_INSTRUCTIONS_CHARS = 16_384

Name = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Instructions = Annotated[str, Meta(max_length=MAX_INSTRUCTIONS_CHARS)] | None
Content = str | list[Any]


class StrictStruct(Struct, forbid_unknown_fields=True):
    """The base class of schemas that reject unknown fields."""


class TypedObject(Struct):
    """A JSON object with a string `type` field."""

    type: str


class Tool(Struct):
    """A tool definition in `tools` or in a `tool_addition` block."""

    type: str | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    defer_loading: bool | None = None


class ToolTarget(TypedObject):
    """The `tool` field of a `tool_addition` or `tool_removal` block."""

    name: Name | None = None
    server_name: Name | None = None
    definition: Tool | None = None


class ToolChange(Struct):
    """A `tool_addition` or `tool_removal` block."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ToolTarget


class CompactionBlock(StrictStruct):
    """A `compaction` block, whose `content` replaces all earlier messages. Clients resend it unmodified."""

    type: Literal["compaction"]
    content: Name | None = None
    signature: str | None = None
    encrypted_content: str | None = None
    tool_changes: list[ToolChange] | None = None
    cache_control: dict[str, Any] | None = None


class Text(Struct):
    """A `text` content block."""

    type: Literal["text"]
    text: str


class Source(TypedObject):
    """The `source` field of an `image` or `document` block."""

    data: str | None = None
    media_type: str | None = None
    url: str | None = None
    content: Content | None = None


class Media(Struct):
    """An `image` or `document` content block."""

    source: Source
    title: str | None = None
    context: str | None = None


class SearchResult(Struct):
    """A `search_result` block."""

    source: str
    title: str
    content: list[Text]


class Thinking(Struct):
    """A `thinking` block."""

    thinking: str
    signature: str | None = None


class ToolUse(Struct):
    """A `tool_use`, `server_tool_use` or `mcp_tool_use` block."""

    id: Name
    name: Name
    input: dict[str, Any]


class ToolResult(Struct):
    """A `tool_result` block, which contains the output of a client tool."""

    tool_use_id: Name
    content: Content | None = None
    is_error: bool | None = None
    status: str | None = None


class ServerResult(Struct):
    """A `*_tool_result` block, which contains the output of a server tool."""

    tool_use_id: Name


class ToolReference(Struct):
    """A `tool_reference` block, which names a deferred tool that a tool search loaded."""

    tool_name: Name


class Message(Struct):
    """An item of the `messages` field of a request."""

    role: Literal["user", "assistant", "system"]
    content: Content | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: dict[str, Any] | None = None


class Summarize(StrictStruct):
    """The `compaction` field of a request, which triggers on-demand compaction."""

    type: Literal["summarize"]
    instructions: Instructions = None


class InputTokens(StrictStruct):
    """A threshold whose `value` is an input token count."""

    type: Literal["input_tokens"]
    value: Count


class ToolUses(StrictStruct):
    """A `keep` limit whose `value` is a tool call count."""

    type: Literal["tool_uses"]
    value: Count


class ClearTrigger(StrictStruct):
    """The threshold above which tool results are cleared."""

    type: Literal["input_tokens", "tool_uses"]
    value: Count


class ThinkingTurns(StrictStruct, tag="thinking_turns"):
    """The number of turns that retain their thinking."""

    value: Annotated[int, Meta(gt=0)]


class AllTurns(StrictStruct, tag="all"):
    """The `keep` value that retains all thinking."""


class Compact(StrictStruct, tag="compact_20260112"):
    """The `compact_20260112` edit, which compacts if the input token count reaches `trigger`."""

    trigger: InputTokens | None = None
    pause_after_compaction: bool | None = None
    instructions: Instructions = None


class ClearToolUses(StrictStruct, tag="clear_tool_uses_20250919"):
    """The `clear_tool_uses_20250919` edit, which clears all but the last `keep` tool results."""

    trigger: ClearTrigger | None = None
    keep: ToolUses | None = None
    clear_at_least: InputTokens | None = None
    exclude_tools: list[str] | None = None
    clear_tool_inputs: bool | list[str] | None = None


class ClearThinking(StrictStruct, tag="clear_thinking_20251015"):
    """The `clear_thinking_20251015` edit, which strips thinking from all but the last `keep` turns."""

    keep: ThinkingTurns | AllTurns | Literal["all"] | None = None


class ContextManagement(StrictStruct):
    """The `context_management` field of a request."""

    edits: list[Compact | ClearToolUses | ClearThinking] | None = None


class ToolChoice(Struct):
    """The `tool_choice` field of a request."""

    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None


class ThinkingConfig(TypedObject):
    """The `thinking` field of a request: the mode and the token budget."""

    budget_tokens: Count | None = None
    block_binding: dict[str, Any] | None = None


class OutputConfig(Struct):
    """The `output_config` field of a request: effort level, output format and task budget."""

    effort: str | None = None
    format: dict[str, Any] | None = None
    task_budget: dict[str, Any] | None = None


class RequestBody(Struct):
    """A request body. The items of `messages` are validated separately."""

    messages: list[Any]
    model: Name | None = None
    max_tokens: Count | None = None
    system: str | list[Text] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    metadata: dict[str, Any] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    compaction: Summarize | None = None
    context_management: ContextManagement | None = None


class _CommonText(Struct, tag="text"):
    text: str


class _CommonThinking(Thinking, tag="thinking"):
    pass


class _CommonToolUse(ToolUse, tag="tool_use"):
    pass


class _CommonToolResult(ToolResult, tag="tool_result"):
    content: str | list[Text] | None = None


class _CommonUserMessage(StrictStruct, tag_field="role", tag="user"):
    content: str | list[_CommonText | _CommonToolResult]


class _CommonAssistantMessage(StrictStruct, tag_field="role", tag="assistant"):
    content: str | list[_CommonText | _CommonThinking | _CommonToolUse]


class CommonMessages(Struct):
    """Messages with only the common block types, which one `msgspec.convert` call can validate."""

    messages: list[_CommonUserMessage | _CommonAssistantMessage]
