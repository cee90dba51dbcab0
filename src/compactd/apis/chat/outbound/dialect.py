"""The differences between Chat Completions upstreams. Most silently ignore unsupported fields."""

from dataclasses import dataclass, field, replace
from typing import Literal

from compactd.errors import ApiError
from compactd.history.messages import Json

# Thinking from a chat upstream is unsigned, so it receives a placeholder signature with this prefix.
UNSIGNED_THINKING_PREFIX = "compactd-unsigned:"
# OpenAI caches prompts automatically, so its clients set no cache markers. This object, compared by identity,
# is the `cache_control` of translated requests and enables the same on a Messages upstream.
AUTOMATIC_CACHING = {"type": "ephemeral"}


@dataclass(frozen=True, slots=True, eq=False)
class Dialect:
    """The features and field names that one type of upstream supports."""

    name: str
    max_tokens_field: str = "max_tokens"
    thinking_switch: Literal["effort", "template", "think"] = "effort"
    no_thinking: Json = field(default_factory=dict)
    """The fields that disable thinking if `thinking_switch` is `effort`."""
    reasoning_fields: tuple[str, ...] | None = ()
    """The fields in which to resend previous thinking. None selects the field in which it was received."""
    forced_tools: Literal["by_name", "by_narrowing"] | None = "by_name"
    reports_stop_sequence: bool = False
    supports_prefill: bool = False
    echoes_prefill: bool = False
    """Whether a non-streaming reply starts with the prefill."""
    supports_tools: bool = True
    parallel_calls_are_opt_in: bool = False
    supports_thinking: bool = True
    supports_images: bool = True
    supports_image_urls: bool = True
    supports_pdfs: bool = False
    supports_top_k: bool = True

    def create_unsupported_error(self, path: str, description: str) -> ApiError:
        """Return the 400 error for the unsupported content at `path`, named by `description`."""
        return ApiError(400, f"{path}: {description} cannot be sent to {self.name}.")


GENERIC = Dialect(
    "a Chat Completions upstream",
    no_thinking={"thinking": {"type": "disabled"}},
    reasoning_fields=None,
    supports_pdfs=True,
)
OPENAI = Dialect(
    "OpenAI's chat API",
    max_tokens_field="max_completion_tokens",
    no_thinking={"reasoning_effort": "none"},
    supports_pdfs=True,
    supports_top_k=False,
)
LM_STUDIO = replace(GENERIC, name="LM Studio", forced_tools="by_narrowing", supports_pdfs=False)
VLLM = Dialect(
    "vLLM",
    thinking_switch="template",
    reasoning_fields=("reasoning", "reasoning_content"),  # Older releases read the second.
    reports_stop_sequence=True,
    supports_prefill=True,
)
LLAMA_CPP = Dialect(
    "this llama.cpp model",
    thinking_switch="template",
    reasoning_fields=("reasoning_content",),
    forced_tools="by_narrowing",
    supports_prefill=True,
    echoes_prefill=True,
    parallel_calls_are_opt_in=True,
)
OLLAMA = Dialect(
    "this Ollama model",
    thinking_switch="think",
    reasoning_fields=("thinking",),
    forced_tools=None,
    supports_image_urls=False,
)
# An Ollama version that cannot disable prompt truncation is called through its OpenAI endpoint.
TRUNCATING_OLLAMA = Dialect(OLLAMA.name, forced_tools=None, supports_image_urls=False, supports_top_k=False)
# Validates requests before the upstream is identified. It rejects only what every dialect rejects.
PERMISSIVE = Dialect(GENERIC.name, supports_prefill=True, supports_pdfs=True)
