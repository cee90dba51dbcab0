"""Checks that a passthrough prompt fits Ollama's window, because its OpenAI endpoints truncate silently.

A token estimate is not sufficient: digits and some scripts use several times the average token count.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import msgspec

from compactd.apis.protocol import ModelRequest
from compactd.engine.effects import Flow
from compactd.engine.events import build_usage_event
from compactd.engine.model.upstream import Reply
from compactd.errors import ApiError, ContextOverflowError

_TEMPLATE_TOKENS = 512
_MAX_CACHED_PROMPTS = 32
_PROMPT_FIELDS = ("model", "system", "tools")


class TruncationGuard:
    """Requests an exact token count, unless an upper bound of one token per byte fits the window."""

    def __init__(self) -> None:
        # Each entry is a prompt's size in bytes, its hash and its token count.
        self._counted_prompts: deque[tuple[int, int, int]] = deque(maxlen=_MAX_CACHED_PROMPTS)

    def validate_prompt_length(
        self, request: ModelRequest, window: int | None, create_reply: Callable[[ModelRequest], Flow[Reply]]
    ) -> Flow[None]:
        """Raise `ContextOverflowError` if the prompt of `request` exceeds the upstream's window.

        `create_reply` must reject an oversized prompt instead of truncating it.
        """
        prompt = {name: request.view[name] for name in (*_PROMPT_FIELDS, "messages") if name in request.view}
        # Without its closing brackets, a conversation's JSON is a prefix of its next turn's JSON.
        data = msgspec.json.encode(prompt).removesuffix(b"]}")
        if window and self._estimate_max_tokens(data) < window:
            return
        if prompt["messages"] and prompt["messages"][-1]["role"] == "assistant":
            # A translation for Ollama cannot end with a prefill.
            prompt["messages"] = [*prompt["messages"], {"role": "user", "content": "."}]
        try:
            reply = yield from create_reply(replace(request, view={**prompt, "max_tokens": 1}))
        except ContextOverflowError:
            raise
        except ApiError as error:
            if error.status != 400:
                raise
            return  # The upstream may still accept the untranslated body.
        yield build_usage_event(request, "truncation_probe", reply.usage)
        if tokens := reply.usage.prompt_tokens:
            self._counted_prompts.append((len(data), hash(data), tokens))

    def _estimate_max_tokens(self, data: bytes) -> int:
        """Return an upper bound for the tokens in `data`, using the exact count of a prefix if cached."""
        prefix_adjustments = (
            tokens - size
            for size, digest, tokens in tuple(self._counted_prompts)
            if hash(data[:size]) == digest
        )
        return len(data) + min(prefix_adjustments, default=_TEMPLATE_TOKENS)
