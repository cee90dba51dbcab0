"""Decides which requests may reuse a stored summary.

An LLM summary can repeat the system prompt, and the end users of one API key can send identical messages and
receive identical replies. So equal text never shows that two requests belong to one conversation. A summary
is reused under another system prompt only if the model that wrote it read none, or if the summarized messages
contain a random tool call ID that was issued after the conversation's first summary.
"""

import hashlib
import re
from functools import cached_property
from typing import NamedTuple

from compactd.apis.messages.inbound.api import strip_billing_line
from compactd.engine.context import RequestContext
from compactd.engine.effects import Flow, PutCacheEntry
from compactd.engine.summary import cache
from compactd.engine.summary.entries import CacheHit, MarkerEntry, SummaryOrigin
from compactd.history.messages import Json, extract_text, is_tool_call, iter_blocks, normalize_content

_SHARED_SCOPE = ""
_MARKER_SCOPE = "marker"
# Some upstreams number their calls, as in `call_0001` or `functions.read_file:1`. Those IDs are not unique.
_ID_SEGMENT = re.compile(r"[A-Za-z0-9]{16,}")
_MIN_DISTINCT_ID_CHARS = 10


class SummaryTarget(NamedTuple):
    """The cache key and origin of a summary that is about to be written."""

    key: str
    origin: SummaryOrigin
    includes_system: bool
    """Whether the summarization request may contain the system prompt."""


class SummaryScope:
    """The part of the summary cache that one request may read and write.

    `omits_system` is for a caller whose prompt cache no summarization request can hit. Its summaries are
    all written without the system prompt.
    """

    def __init__(
        self, context: RequestContext, instructions: str | None = None, *, omits_system: bool = False
    ) -> None:
        self._context, self._instructions, self._omits_system = context, instructions, omits_system

    @cached_property
    def _prefix_keys(self) -> list[str]:
        return cache.get_history_keys(self._context, self._instructions)

    @cached_property
    def _system_digest(self) -> str:
        """The hash of the system prompt, or an empty string if no summarizing model reads one."""
        context = self._context
        system_text = extract_text(normalize_content(strip_billing_line(context.request.view).get("system")))
        if self._omits_system or not (system_text and context.services.uses_llm_summary(self._instructions)):
            return ""
        return _compute_salted_hash(context.caller.identity, system_text)

    def can_reuse_summary(self, origin: SummaryOrigin) -> bool:
        """Return whether this request may reuse a matching summary that was created for `origin`."""
        return origin.is_shared or origin.system_digest == self._system_digest

    def find_entries(self, is_usable: cache.EntryFilter = lambda _hit: True) -> Flow[list[CacheHit]]:
        """Return the usable entries for this history's prefixes, longest first, up to an `InUseEntry`."""
        scopes = dict.fromkeys([self._system_digest, _SHARED_SCOPE])
        prefix_lengths = {
            self._build_key(scope, length): length
            for length in range(len(self._prefix_keys), 0, -1)
            for scope in scopes
        }
        return cache.find_cache_hits(prefix_lengths, is_usable)

    def choose_target(self, cut: int, previous: SummaryOrigin | None = None) -> Flow[SummaryTarget]:
        """Return the target for a summary of `history[:cut]` that includes the summary from `previous`.

        The request normally contains the system prompt, to hit the prompt cache. Once these messages have
        been summarized under another system prompt it is omitted, so that the summary can be shared.
        """
        private_since = previous.private_since if previous else 0
        if (
            self._system_digest
            and not private_since
            and not (yield from self._has_different_system_prompt(previous))
        ):
            private_since = len(self._context.history)
            marker_origin = self._build_target(cut, private_since).origin
            yield PutCacheEntry(MarkerEntry(self._build_key(_MARKER_SCOPE, cut), marker_origin))
        return self._build_target(cut, private_since)

    def extend_target(self, cut: int, previous: SummaryOrigin | None) -> SummaryTarget:
        """Return the target for the summary from `previous`, once its record is extended to `cut`."""
        return self._build_target(cut, previous.private_since if previous else 0)

    def _has_different_system_prompt(self, previous: SummaryOrigin | None) -> Flow[bool]:
        lengths = range(previous.messages + 1 if previous else 1, len(self._prefix_keys) + 1)
        marker_keys = [self._build_key(_MARKER_SCOPE, length) for length in lengths]
        markers = yield from cache.get_entries(marker_keys, MarkerEntry)
        origins = filter(None, [previous, *(marker.origin for marker in markers)])
        return any(origin.system_digest != self._system_digest for origin in origins)

    def _build_target(self, cut: int, private_since: int) -> SummaryTarget:
        context = self._context
        is_shared = not private_since or any(
            map(_has_random_id, iter_blocks(context.history[private_since:cut]))
        )
        origin = SummaryOrigin(
            context.model,
            cut,
            written=context.services.clock.get_wall_time(),
            request_length=len(context.history),
            system_digest=self._system_digest,
            private_since=private_since,
            is_shared=is_shared,
        )
        scope = _SHARED_SCOPE if is_shared else self._system_digest
        includes_system = not self._omits_system and (private_since > 0 or not self._system_digest)
        return SummaryTarget(self._build_key(scope, cut), origin, includes_system)

    def _build_key(self, scope: str, prefix_length: int) -> str:
        return _compute_salted_hash(scope, self._prefix_keys[prefix_length - 1])


def _compute_salted_hash(salt: str, text: str) -> str:
    return hashlib.sha256(f"{salt}\n{text}".encode(errors="surrogatepass")).hexdigest()


def _has_random_id(block: Json) -> bool:
    if not is_tool_call(block):
        return False
    segments = _ID_SEGMENT.findall(block["id"])
    return any(
        len(set(segment)) >= _MIN_DISTINCT_ID_CHARS
        and segment.rstrip("0123456789") not in block.get("name", "")
        for segment in segments
    )
