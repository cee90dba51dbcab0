"""Merge the highest-ranked chunks into redacted passages that fit a token budget."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from compactd.history.secrets import REDACTED, may_continue_table, redact_secrets
from compactd.history.token_estimates import estimate_text_size
from compactd.record.text.redaction import redact_pasted_secrets
from compactd.search.index import SearchIndex
from compactd.search.ranking import rank_chunks

DEFAULT_BUDGET = 1500

_MAX_PASSAGE_CHUNKS = 3
_MAX_PASSAGE_TOKENS = 600
# A search limited by passage count ranks candidates for this many tokens per passage.
_RANKED_TOKENS_PER_PASSAGE = 150
# Secret detection needs the surrounding text: a private key's header may be this many chunks earlier.
_CONTEXT_CHUNKS_BEFORE = 30
_CONTEXT_CHUNKS_AFTER = 4


@dataclass(frozen=True, slots=True)
class Passage:
    """An excerpt of an original message that matches a query.

    Attributes:
        text: The excerpt, with secrets redacted.
        source: `user`, `assistant`, `tool`, `system`, `document`, `summary`, or `program` for injected text.
        message: The zero-based index of the message in the full conversation.
        score: The relevance to the query. Higher is better.
    """

    text: str
    source: str
    message: int
    score: float


def find_passages(
    index: SearchIndex, query: str, budget: int = DEFAULT_BUDGET, *, end: int | None = None
) -> list[Passage]:
    """Return the passages that match `query`, by descending score.

    Args:
        index: The index of the conversation.
        query: The keywords to search for.
        budget: The maximum total size of the passages, in tokens.
        end: The number of leading messages to search, or `None` for all.
    """
    _, ranked = rank_chunks(index, query, budget, end)
    return pack_passages(index, ranked.items(), budget)


def search_top_passages(index: SearchIndex, query: str, limit: int) -> list[Passage]:
    """Return the `limit` highest-ranked passages that contain a term of `query`."""
    budget = limit * _MAX_PASSAGE_TOKENS
    matches, ranked = rank_chunks(index, query, limit * _RANKED_TOKENS_PER_PASSAGE, None)
    matching = (
        (chunk_index, score) for chunk_index, score in ranked.items() if matches.get_chunk_terms(chunk_index)
    )
    return pack_passages(index, matching, budget)[: max(0, limit)]


def pack_passages(index: SearchIndex, ranked: Iterable[tuple[int, float]], budget: int) -> list[Passage]:
    """Select `ranked` chunks up to `budget` tokens, skip duplicates, and merge adjacent chunks."""
    runs: list[tuple[list[int], float]] = []
    seen_texts = set()
    available_tokens = budget
    for chunk_index, score in ranked:
        text = index.chunks[chunk_index].strip()
        if not text or text in seen_texts:
            continue
        available_tokens -= estimate_text_size(text).total
        if available_tokens < 0:
            break
        seen_texts.add(text)
        for run, _ in runs:
            is_adjacent = (
                chunk_index in (min(run) - 1, max(run) + 1)
                and index.origins[chunk_index] is index.origins[run[0]]
            )
            if is_adjacent and len(run) < _MAX_PASSAGE_CHUNKS:
                run.append(chunk_index)
                break
        else:
            runs.append(([chunk_index], score))
    passages = [build_passage(index, min(run), max(run) + 1, score) for run, score in runs]
    # A redaction marker may be longer than the secret that it replaces.
    cumulative_tokens = accumulate(estimate_text_size(passage.text).total for passage in passages)
    return [passage for passage, tokens in zip(passages, cumulative_tokens, strict=True) if tokens <= budget]


def build_passage(index: SearchIndex, start: int, end: int, score: float) -> Passage:
    """Return the redacted passage for chunks `start` to `end` (exclusive) of one text."""
    message_index, kind, chunk_range = index.origins[start]
    prefix = "".join(index.chunks[max(chunk_range.start, start - _CONTEXT_CHUNKS_BEFORE) : start])
    if start - chunk_range.start > _CONTEXT_CHUNKS_BEFORE and may_continue_table(prefix):
        prefix = "".join(index.chunks[chunk_range.start : start])  # The header identifies the secret columns.
    text = "".join(index.chunks[start:end])
    context = prefix + text + "".join(index.chunks[end : min(chunk_range.stop, end + _CONTEXT_CHUNKS_AFTER)])
    # Without the start of the message, a line may be inside a code fence, so treat it as pasted text.
    may_be_typed = kind == "user" and start - chunk_range.start <= _CONTEXT_CHUNKS_BEFORE
    redacted = redact_pasted_secrets(context) if may_be_typed else redact_secrets(context)
    if redacted != context:
        text = _slice_redacted_text(context, redacted, len(prefix), len(prefix) + len(text))
    return Passage(text.strip(), "assistant" if kind == "call" else kind, message_index, score)


def _slice_redacted_text(original: str, redacted: str, start: int, end: int) -> str:
    """Return the slice of `redacted` that corresponds to `original[start:end]`.

    No text is copied from `original`, so an alignment error cannot leak a secret.
    """
    parts = []
    consumed_offset = 0
    for part_index, unredacted_part in enumerate(redacted.split(REDACTED)):
        offset = (
            original.find(unredacted_part, consumed_offset)
            if unredacted_part or not part_index
            else len(original)
        )
        if max(consumed_offset, start) < min(offset, end):
            parts.append(REDACTED)
        parts.append(unredacted_part[max(0, start - offset) : max(0, end - offset)])
        consumed_offset = offset + len(unredacted_part)
    return "".join(parts)
