"""Builds the model objects that `GET /v1/models` returns."""

from compactd.history.messages import Json


def build_default_model_object(
    name: str, *, supports_images: bool = False, supports_pdfs: bool = False, supports_thinking: bool = False
) -> Json:
    """Build the object for the model `name`, with the given capabilities and all SDK-required keys."""
    not_supported = {"supported": False}
    thinking = {"supported": supports_thinking}
    unsupported_capabilities = (
        "async_tools",
        "batch",
        "citations",
        "code_execution",
        "context_management",
        "structured_outputs",
    )
    thinking_types = {
        "adaptive": thinking,
        "enabled": thinking,
        "disabled": {"supported": True},
        "between_tools": not_supported,
    }
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": None,
        "max_tokens": None,
        "capabilities": {
            **dict.fromkeys(unsupported_capabilities, not_supported),
            "server_tools": {**not_supported, "code_execution": not_supported, "web_search": not_supported},
            "effort": {
                **thinking,
                **dict.fromkeys(("low", "medium", "high"), thinking),
                "xhigh": not_supported,
                "max": not_supported,
            },
            "image_input": {"supported": supports_images},
            "pdf_input": {"supported": supports_pdfs},
            "thinking": {**thinking, "types": thinking_types},
        },
    }
