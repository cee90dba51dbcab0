"""The record: the part of a summary that code extracts from the conversation, without a model.

`builder.build_summary` runs these stages. Each returns a new value (see `models`) and modifies no input.

1. `extract` parses messages and previous records into `ConversationFacts`.
2. `candidates` segments the facts into `Candidates`: passages and the dependencies between them.
3. `scoring` computes the `Scores` of the passages with the weights in weights.json.
4. `status` derives the sections on the current state and the recent actions.
5. `select` fills the budget in priority order and returns a `Selection`.
6. `render` formats the selection with the headings and markers of `layout`.
"""

from compactd.record.builder import build_summary, extract_recorded_statements, extract_user_statements
from compactd.record.layout import split_summary
from compactd.record.render.llm_summary import escape_llm_summary
from compactd.record.text.tokens import count_tokens, iter_chunks
from compactd.record.transcript import append_redacted_turns, append_turns

__all__ = [
    "append_redacted_turns",
    "append_turns",
    "build_summary",
    "count_tokens",
    "escape_llm_summary",
    "extract_recorded_statements",
    "extract_user_statements",
    "iter_chunks",
    "split_summary",
]
