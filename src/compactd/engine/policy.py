"""The operator's compaction settings."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from compactd.apis.json_values import PositiveInt
from compactd.history.request_validation import MIN_TRIGGER_TOKENS

DEFAULT_BUDGET = 4096
DEFAULT_TRIGGER = 150_000
MIN_BUDGET = 64

ModelName = Annotated[str, Meta(min_length=1)]


class Policy(Struct, frozen=True, kw_only=True):
    """The settings that the engine reads. docs/reference/configuration.md documents each field."""

    budget: Annotated[int, Meta(ge=MIN_BUDGET)] | None = None
    min_trigger: PositiveInt = MIN_TRIGGER_TOKENS
    model: ModelName | None = None
    summary_model: ModelName | None = None
    summarizer: Literal["model", "extractive"] = "model"
    record: Literal["auto", "always", "never"] = "auto"
    window: Annotated[int, Meta(ge=512)] | None = None
    ahead: bool = False
    auto: bool = False
    recall: bool = True
    trigger: PositiveInt = DEFAULT_TRIGGER
    keep_turns: Annotated[int, Meta(ge=0)] | None = None
    keep_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_passes: PositiveInt = 100
    max_tool_changes: PositiveInt = 1000
    keep_thinking: tuple[Annotated[str, Meta(pattern=r"^.+=(all|[1-9][0-9]{0,8})$")], ...] = ()

    @property
    def base_budget(self) -> int:
        """`budget` or its default. Only a prefix compaction raises that default with its trigger."""
        return self.budget or DEFAULT_BUDGET

    def get_thinking_turns(self, model: str) -> int | None:
        """Return how many turns `clear_thinking` retains for `model` by default, or None for all."""
        turns = dict(entry.rsplit("=", 1) for entry in self.keep_thinking).get(model, "1")
        return None if turns == "all" else int(turns)

    def should_append_record(self, instructions: str | None) -> bool:
        """Return whether the record is appended to an LLM summary that is written with `instructions`."""
        return self.record == "always" or (self.record == "auto" and not instructions)
