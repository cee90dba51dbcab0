"""Fake Chat Completions APIs of OpenAI, vLLM and llama.cpp. All enforce the strictest chat template."""

import json
import secrets

from tests.support.fake_common import (
    RejectionError,
    encode_sse,
    require_condition,
    require_known_keys,
    split_stream_deltas,
)

FIELDS = {
    *(
        "model",
        "messages",
        "stream",
        "stream_options",
        "stop",
        "temperature",
        "top_p",
        "tools",
        "tool_choice",
    ),
    *("parallel_tool_calls", "response_format", "reasoning_effort", "max_completion_tokens"),
}
MESSAGE_KEYS = {"system": (), "user": (), "assistant": ("tool_calls",), "tool": ("tool_call_id",)}
FINISH_REASONS = {
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}


def get_content_parts(message):
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def extract_text(message):
    calls = [call["function"] for call in message.get("tool_calls") or []]
    texts = [
        message.get("reasoning_content") or message.get("reasoning"),
        *(part.get("text") for part in get_content_parts(message)),
        *(f"{call['name']} {call['arguments']}" for call in calls),
    ]
    return "\n".join(filter(None, texts))


class OpenAIApi:
    stream_content_type = "text/event-stream"
    owner = "openai"
    fields = FIELDS
    fingerprint = "fp_1"
    reasoning_keys = ()
    part_types = ("text", "image_url", "file")

    def __init__(self, upstream):
        self.upstream = upstream

    def get_generation_api(self, path, body):
        return self if path == "/v1/chat/completions" else None

    def make_error_body(self, status, message, **extra_fields):
        error_type = "server_error" if status >= 500 else "invalid_request_error"
        return {
            "error": {"message": message, "type": error_type, "param": None, "code": None, **extra_fields}
        }

    def handle_discovery_request(self, http_request, body):
        if http_request.path == "/v1/models":
            return {"object": "list", "data": list(map(self.make_model_info, self.upstream.models))}
        return None

    def make_model_info(self, name):
        return {"id": name, "object": "model", "created": 1767225600, "owned_by": self.owner}

    @property
    def published_window(self):
        return self.upstream.window if self.upstream.publish_window else None

    def record_prompt(self, request, messages):
        tools = json.dumps(request.body["tools"]) if request.body.get("tools") else ""
        image_count = sum(
            part["type"] != "text" for message in messages for part in get_content_parts(message)
        )
        request.record_prompt(
            [tools], list(map(extract_text, messages)), image_count, self.upstream.count_tokens
        )

    def validate_request(self, request):
        body = request.body
        self.record_prompt(request, body.get("messages") or [])
        require_known_keys(body, self.fields | self.upstream.extra_fields, "")
        require_condition(body.get("model") and body.get("messages"), "`model` and `messages` are required")
        require_condition(
            body.get("stream") or "stream_options" not in body, "`stream_options` needs `stream`"
        )
        require_condition(body.get("tools") != [], "`tools` must not be an empty array")
        for name in ("tool_choice", "parallel_tool_calls"):
            require_condition(body.get("tools") or name not in body, f"`{name}` is only allowed with `tools`")
        for index, message in enumerate(body["messages"]):
            self.check_message(message, f"messages.{index}")
        self.check_message_order(body["messages"])
        max_tokens = body.get("max_completion_tokens", body.get("max_tokens", 1))
        require_condition(max_tokens >= 1, "max_tokens must be at least 1")
        if self.upstream.window:
            self.check_context_limit(request, max_tokens, self.upstream.window)

    def check_message(self, message, path):
        role = message["role"]
        require_condition(role in MESSAGE_KEYS, f"{path}.role: Unexpected message role")
        reasoning_keys = self.reasoning_keys if role == "assistant" else ()
        require_known_keys(message, {"role", "content", *MESSAGE_KEYS[role], *reasoning_keys}, f"{path}.")
        require_condition(message.get("tool_calls") != [], f"{path}.tool_calls: empty array")
        has_content = message.get("content") not in (None, [])
        require_condition(
            has_content or message.get("tool_calls"), f"{path}.content: expected a string, got null"
        )
        require_condition(role != "user" or message["content"], f"{path}.content: must not be empty")
        for part in get_content_parts(message):
            allowed_types = self.part_types if role == "user" else ("text",)
            require_condition(
                part["type"] in allowed_types, f"{path}.content: unsupported content[].type for this role"
            )
            require_known_keys(part, {"type", part["type"]}, f"{path}.content.")
        for call in message.get("tool_calls") or []:
            require_known_keys(call, {"id", "type", "function"}, f"{path}.tool_calls.")
            require_condition(
                isinstance(call["function"]["arguments"], str), f"{path}: arguments must be a string"
            )

    def check_message_order(self, messages):
        pending_ids, previous_role = set(), "system"
        for index, message in enumerate(messages):
            role = message["role"]
            require_condition(role != "system" or index == 0, "System message must be at the beginning.")
            if role == "tool":
                require_condition(
                    message["tool_call_id"] in pending_ids, "A 'tool' message must answer a 'tool_calls' one."
                )
                pending_ids.remove(message["tool_call_id"])
            elif role != "system":
                require_condition(
                    not pending_ids, "'tool_calls' must be followed by a tool message for each id."
                )
                alternates = role != previous_role and (role, previous_role) != ("assistant", "system")
                require_condition(
                    alternates, "Conversation roles must alternate user/assistant/user/assistant/..."
                )
                pending_ids = {call["id"] for call in message.get("tool_calls") or []}
            previous_role = role
        require_condition(not pending_ids, "'tool_calls' must be followed by a tool message for each id.")

    def check_context_limit(self, request, max_tokens, window):
        input_tokens = request.prompt_tokens
        if input_tokens + max_tokens <= window:
            return
        message = f"This model's maximum context length is {window} tokens. However, " + (
            f"your messages resulted in {input_tokens} tokens. Please reduce the length of the messages."
            if input_tokens > window
            else f"you requested {input_tokens + max_tokens} tokens "
            f"({input_tokens} in the messages, {max_tokens} in the completion). "
            "Please reduce the length of the messages or completion."
        )
        raise RejectionError(
            message, body=self.make_error_body(400, message, param="messages", code="context_length_exceeded")
        )

    def make_finish_fields(self, request, reply):
        return {"finish_reason": FINISH_REASONS.get(reply.effective_stop_reason, "stop")}

    def make_usage(self, request, reply):
        input_tokens, output_tokens, cached_tokens = reply.get_token_counts(
            request, self.upstream.count_tokens
        )
        if reply.stop_reason == "model_context_window_exceeded" and self.upstream.window and not reply.usage:
            output_tokens = self.upstream.window - input_tokens
        return {
            "prompt_tokens": input_tokens + cached_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + cached_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def make_tool_calls(self, reply):
        functions = [
            {"name": name, "arguments": json.dumps(arguments)} for name, arguments in reply.tool_calls
        ]
        return [
            {"id": f"call_{secrets.token_hex(8)}", "type": "function", "function": function}
            for function in functions
        ]

    def build_response(self, request, reply):
        message = {"role": "assistant", "content": reply.text or None}
        if reply.thinking and self.reasoning_keys:
            message[self.reasoning_keys[0]] = reply.thinking
        if reply.tool_calls:
            message["tool_calls"] = self.make_tool_calls(reply)
        choice = {"index": 0, "message": message, **self.make_finish_fields(request, reply)}
        usage = {} if reply.usage is False else {"usage": self.make_usage(request, reply)}
        envelope = {
            "id": "chatcmpl-1",
            "system_fingerprint": self.fingerprint,
            "model": request.body["model"],
        }
        return {**envelope, "choices": [choice], **usage}

    def generate_deltas(self, reply):
        yield {"role": "assistant", "content": ""}
        if self.reasoning_keys:
            yield from (
                {self.reasoning_keys[0]: chunk} for chunk in split_stream_deltas(reply.thinking or "")
            )
        yield from ({"content": chunk} for chunk in split_stream_deltas(reply.text))
        for index, call in enumerate(self.make_tool_calls(reply)):
            yield {
                "tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]
            }
            for chunk in split_stream_deltas(call["function"]["arguments"]):
                yield {"tool_calls": [{"index": index, "function": {"arguments": chunk}}]}

    def build_frames(self, request, reply):
        envelope = {
            "id": "chatcmpl-1",
            "system_fingerprint": self.fingerprint,
            "model": request.body["model"],
        }
        for delta in self.generate_deltas(reply):
            yield encode_sse({**envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
        if reply.disconnects:
            return
        yield encode_sse(
            {**envelope, "choices": [{"index": 0, "delta": {}, **self.make_finish_fields(request, reply)}]}
        )
        if reply.usage is not False and request.body.get("stream_options", {}).get("include_usage"):
            yield encode_sse({**envelope, "choices": [], "usage": self.make_usage(request, reply)})
        yield b"data: [DONE]\n\n"


class VllmApi(OpenAIApi):
    owner = "vllm"
    fields = FIELDS | {
        *("max_tokens", "top_k", "chat_template_kwargs", "continue_final_message", "add_generation_prompt")
    }
    reasoning_keys = ("reasoning", "reasoning_content")
    part_types = ("text", "image_url")

    def make_model_info(self, name):
        return {**super().make_model_info(name), "max_model_len": self.published_window}

    def check_context_limit(self, request, max_tokens, window):
        input_tokens = request.prompt_tokens
        require_condition(
            input_tokens < window,
            f"This model's maximum context length is {window} tokens. However, your request has "
            f"{input_tokens} input tokens. Please reduce the length of the input messages.",
        )
        require_condition(
            input_tokens + max_tokens <= window,
            f"'max_tokens' or 'max_completion_tokens' is too large: {max_tokens}. This model's maximum "
            f"context length is {window} tokens and your request has {input_tokens} input tokens "
            f"({max_tokens} > {window} - {input_tokens}).",
        )

    def make_finish_fields(self, request, reply):
        stop_sequence = request.body["stop"][0] if reply.stop_reason == "stop_sequence" else None
        return {**super().make_finish_fields(request, reply), "stop_reason": stop_sequence}


class LlamaCppApi(OpenAIApi):
    owner = "llamacpp"
    fields = VllmApi.fields
    capabilities = ("tools", "vision")
    reasoning_keys = ("reasoning_content",)
    part_types = ("text", "image_url")

    def make_model_info(self, name):
        return {**super().make_model_info(name), "meta": {"n_ctx_train": 131072}}

    def handle_discovery_request(self, http_request, body):
        if http_request.path == "/props":
            return {
                "default_generation_settings": {"n_ctx": self.published_window},
                "modalities": {"vision": "vision" in self.capabilities},
                "chat_template_caps": {"supports_tools": "tools" in self.capabilities},
            }
        return super().handle_discovery_request(http_request, body)

    def build_response(self, request, reply):
        response, last_message = super().build_response(request, reply), request.body["messages"][-1]
        if last_message["role"] == "assistant":
            response["choices"][0]["message"]["content"] = last_message["content"] + reply.text
        return response

    def check_context_limit(self, request, max_tokens, window):
        if (input_tokens := request.prompt_tokens) >= window:
            message = f"request ({input_tokens} tokens) exceeds the available context size ({window} tokens)"
            error_fields = {"code": 400, "n_prompt_tokens": input_tokens, "n_ctx": window}
            raise RejectionError(
                message,
                body=self.make_error_body(400, message, type="exceed_context_size_error", **error_fields),
            )
