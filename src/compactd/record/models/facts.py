"""The output of the extract stage. Later stages only read it.

Every list and dict is ordered from oldest to latest. Tool calls are numbered from 1, and a field named
`…_call` or `…_calls` contains such numbers.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from compactd.history.messages import Json
from compactd.record.models.pins import PinSet

_MAX_RECENT_EVENTS = 20
_MAX_SHORT_CHAT_MESSAGES = 12


class RequestStatus(StrEnum):
    """The state of a user request. `NOTED` means that the assistant acknowledged it as a persistent rule."""

    OPEN = "open"
    ANSWERED = "answered"
    NOTED = "noted"


@dataclass(slots=True, eq=False)
class DialogueMessage:
    """The text of a user message or an assistant message."""

    is_from_user: bool
    text: str
    request_status: RequestStatus = RequestStatus.OPEN
    is_intermediate: bool = False  # Assistant text between tool calls, as opposed to an answer.
    is_carried_over: bool = False  # Parsed from a previous record.
    is_untrusted: bool = False  # Parsed from an unsigned summary, which anyone could have typed.
    is_long: bool = False  # A previous record marked it as a pasted document.
    is_stored_prompt: bool = False  # A skill or a slash command's prompt, which the user did not type.
    call_count: int = 0  # The number of tool calls before this message.
    edit_count: int = 0  # The number of file changes before this message.
    answers_omitted_request: bool = False  # A previous record omitted the request that it answers.

    @property
    def is_user_authored(self) -> bool:
        """Whether the user wrote the text, as opposed to a model or an agent CLI."""
        return self.is_from_user and not self.is_stored_prompt

    @property
    def is_answer(self) -> bool:
        """Whether this is a final assistant message, as opposed to user text or text between tool calls."""
        return not (self.is_from_user or self.is_intermediate)


class CallOutcome(StrEnum):
    """The outcome of a tool call. `RAN` means that the result shows neither success nor failure."""

    PASSED = "passed"
    DONE = "done"
    RAN = "ran"
    FAILED = "failed"
    DECLINED = "declined"
    UNANSWERED = "no result"


class CallPurpose(StrEnum):
    """The purpose of a tool call, in ascending order of significance."""

    READ_ONLY = "read only"
    OTHER = "other"
    CHANGE = "change"
    CHECK = "check"


class FileEdit(NamedTuple):
    """A replacement of `old_text` by `new_text` in the file at `path`."""

    path: str
    new_text: str
    old_text: str


@dataclass(slots=True)
class Action:
    """A shell command or another tool call. `detail` is the output line that shows its outcome."""

    text: str
    outcome: CallOutcome
    purpose: CallPurpose
    detail: str = ""
    call_number: int = 0
    is_open_error: bool = False
    edit: FileEdit | None = None

    @property
    def applied_edit(self) -> FileEdit | None:
        """`edit` if the call succeeded, otherwise `None`."""
        return self.edit if self.outcome is CallOutcome.DONE else None


@dataclass(slots=True)
class ReadOnlyCall:
    """A read or search tool call. `command` is empty unless the call is a shell command."""

    tool_name: str
    arguments: Json
    path: str
    command: str
    outcome: CallOutcome
    output: str
    is_search: bool


@dataclass(slots=True)
class IntermediateText:
    """Assistant text or thinking between two tool calls."""

    text: str
    is_thinking: bool


@dataclass(slots=True)
class FileState:
    """The files that tool calls read or changed, and their version control state."""

    changes: dict[str, str] = field(default_factory=dict)  # By path: a status such as "deleted", or "".
    change_calls: dict[str, int] = field(default_factory=dict)  # By path: the last call that changed it.
    definitions: dict[str, list[str]] = field(default_factory=dict)  # By path: the names that it defines.
    removal_calls: dict[str, int] = field(default_factory=dict)  # By definition: the call that removed it.
    uncommitted_paths: set[str] = field(default_factory=set)
    edit_count: int = 0
    last_edit_call: int = -1  # The last call with a change that can invalidate a check.
    branch: str = ""


@dataclass(slots=True)
class PlanState:
    """The latest plan or to-do list."""

    steps: list[str] = field(default_factory=list)
    omitted_step_count: int = 0  # The number of steps that previous records omitted.
    update_call: int = 0  # The last call that updated the plan.
    user_messages_since_update: int = 0
    text_key: tuple[str, str] = ("", "")  # The key of the plan's full text in `ToolActivity.texts`.


@dataclass(slots=True)
class ToolActivity:
    """The tool calls, and the content of their arguments and results."""

    call_count: int = 0
    actions: list[Action] = field(default_factory=list)
    # The latest calls and intermediate texts since the last user message.
    recent_events: deque[Action | ReadOnlyCall | IntermediateText] = field(
        default_factory=lambda: deque(maxlen=_MAX_RECENT_EVENTS)
    )
    has_error_flags: bool = False  # At least one tool result had an `is_error` field.
    texts: dict[tuple[str, str], int] = field(default_factory=dict)  # By (source, text): the call number.
    values: dict[str, dict[str, str]] = field(default_factory=dict)  # By subject and key: "key=value".
    row_subjects: set[str] = field(default_factory=set)  # Subjects that only occurred as rows of a list.
    user_answers: list[str] = field(default_factory=list)  # User input that tool results reported.
    last_answer_index: int = 0  # The length of the dialogue at the last of `user_answers`.

    def add_text(self, source: str, text: str) -> None:
        """Add prose from the arguments or the result of the current call, labeled with `source`."""
        self.texts[source, text] = self.call_count


@dataclass(slots=True)
class ConversationFacts:
    """The dialogue, file state, plan and tool activity extracted from a conversation."""

    llm_summary: str = ""  # The prose of previous summaries.
    dialogue: list[DialogueMessage] = field(default_factory=list)
    omitted_sentence_count: int = 0  # The number of user sentences that previous records omitted.
    truncated_sentences: set[str] = field(default_factory=set)  # The user sentences of truncated messages.
    pins: PinSet = field(default_factory=PinSet)
    files: FileState = field(default_factory=FileState)
    plan: PlanState = field(default_factory=PlanState)
    tools: ToolActivity = field(default_factory=ToolActivity)

    @property
    def is_chat(self) -> bool:
        """Whether the conversation has only dialogue and no tool activity."""
        return not (self.tools.actions or self.files.definitions or self.files.changes or self.tools.values)

    @property
    def is_long_chat(self) -> bool:
        """Whether `is_chat` is true and `dialogue` exceeds `_MAX_SHORT_CHAT_MESSAGES` messages."""
        return self.is_chat and len(self.dialogue) > _MAX_SHORT_CHAT_MESSAGES

    def add_message(self, message: DialogueMessage) -> None:
        """Append `message` to the dialogue, with the current call count and edit count."""
        message.call_count = self.tools.call_count
        message.edit_count = self.files.edit_count
        self.dialogue.append(message)
