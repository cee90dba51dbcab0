"""Fake APIs that silently truncate prompts. Only Ollama's `/api/chat` can disable truncation."""

import json

from tests.support.fake_common import require_condition, require_known_keys, split_stream_deltas
from tests.support.fake_openai import FIELDS, OpenAIApi


def truncate_prompt(api, request, messages):
    """Drop the oldest messages, then the start of the last one, until the prompt fits the window."""
    messages = list(messages)
    first_index = int(messages[0]["role"] == "system")
    while request.prompt_tokens > api.upstream.window:
        request.truncated = True
        if len(messages) - first_index > 1:
            del messages[first_index]
            api.record_prompt(request, messages)
        else:
            request.prompt_tokens = api.upstream.window


class OllamaApi(OpenAIApi):
    owner = "library"
    fields = FIELDS | {"max_tokens"}
    reasoning_keys = ("reasoning",)
    part_types = ("text", "image_url")
    fingerprint = "fp_ollama"

    def __init__(self, upstream):
        super().__init__(upstream)
        self.version = "0.24.0"
        self.capabilities = ["completion", "tools", "vision", "thinking"]
        self.loaded_models = set()

    def get_generation_api(self, path, body):
        if path in ("/api/chat", "/v1/chat/completions"):
            self.loaded_models.add(body["model"] + ("" if ":" in body["model"] else ":latest"))
        if path != "/api/chat":
            return super().get_generation_api(path, body)
        return OllamaChatApi(self.upstream) if body.get("messages") else None

    def handle_discovery_request(self, http_request, body):
        running_models = [
            {"name": name, "context_length": self.published_window} for name in self.loaded_models
        ]
        return {
            "/api/version": {"version": self.version},
            "/api/ps": {"models": running_models},
            "/api/show": {"capabilities": self.capabilities, "model_info": {"llama.context_length": 131072}},
            "/api/chat": {"done": True, "done_reason": "load"},
        }.get(http_request.path) or super().handle_discovery_request(http_request, body)

    def check_context_limit(self, request, max_tokens, window):
        truncate_prompt(self, request, request.body["messages"])


class OllamaChatApi(OpenAIApi):
    stream_content_type = "application/x-ndjson"
    reasoning_keys = ("reasoning",)
    part_types = ("text", "image_url")

    def make_error_body(self, status, message):
        return {"error": message}

    def validate_request(self, request):
        body = request.body
        allowed_keys = {
            "model",
            "messages",
            "tools",
            "think",
            "format",
            "options",
            "stream",
            "truncate",
            "shift",
        }
        require_known_keys(body, allowed_keys, "")
        require_condition("stream" in body, "this endpoint streams unless told not to")
        messages = list(map(self.convert_to_chat_message, body["messages"]))
        self.record_prompt(request, messages)
        for index, message in enumerate(messages):
            self.check_message(message, f"messages.{index}")
        self.check_message_order(messages)
        if self.upstream.window and request.prompt_tokens > self.upstream.window:
            require_condition(body.get("truncate", True), "the input length exceeds the context length")
            truncate_prompt(self, request, messages)

    def convert_to_chat_message(self, message):
        require_known_keys(
            message, {"role", "content", "images", "thinking", "tool_calls", "tool_name", "tool_call_id"}, ""
        )
        require_condition(
            isinstance(message["content"], str), "json: cannot unmarshal content of type string"
        )
        chat_message = {key: message[key] for key in ("role", "content", "tool_call_id") if key in message}
        if "thinking" in message:
            chat_message["reasoning"] = message["thinking"]
        if "images" in message:
            require_condition(not any("," in image for image in message["images"]), "illegal base64 data")
            images = [{"type": "image_url"}] * len(message["images"])
            chat_message["content"] = [{"type": "text", "text": message["content"]}, *images]
        for call in message.get("tool_calls", []):
            require_condition(
                isinstance(call["function"]["arguments"], dict), "json: cannot unmarshal arguments"
            )
            function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}
            chat_message.setdefault("tool_calls", []).append({**call, "function": function})
        return chat_message

    def make_ndjson_line(self, **message_fields):
        return {"message": {"role": "assistant", "content": "", **message_fields}, "done": False}

    def make_tool_calls(self, reply):
        return [{"function": {"name": name, "arguments": arguments}} for name, arguments in reply.tool_calls]

    def make_final_ndjson_line(self, request, reply, **message_fields):
        reason = "length" if self.make_finish_fields(request, reply)["finish_reason"] == "length" else "stop"
        usage = self.make_usage(request, reply)
        token_counts = {"prompt_eval_count": usage["prompt_tokens"], "eval_count": usage["completion_tokens"]}
        return {
            **self.make_ndjson_line(**message_fields),
            "done": True,
            "done_reason": reason,
            **({} if reply.usage is False else token_counts),
        }

    def build_response(self, request, reply):
        return self.make_final_ndjson_line(
            request,
            reply,
            content=reply.text,
            thinking=reply.thinking,
            tool_calls=self.make_tool_calls(reply),
        )

    def build_frames(self, request, reply):
        lines = [
            *(self.make_ndjson_line(thinking=chunk) for chunk in split_stream_deltas(reply.thinking or "")),
            *(self.make_ndjson_line(content=chunk) for chunk in split_stream_deltas(reply.text)),
            *(self.make_ndjson_line(tool_calls=[call]) for call in self.make_tool_calls(reply)),
            *([] if reply.disconnects else [self.make_final_ndjson_line(request, reply)]),
        ]
        return [json.dumps(line).encode() + b"\n" for line in lines]


class TruncatingApi(OpenAIApi):
    """An unidentified server that truncates. Setting `lm_studio` to a version adds its model API."""

    owner = "organization_owner"
    fields = FIELDS | {"max_tokens", "thinking"}
    reasoning_keys = ("reasoning_content",)
    lm_studio = None

    def handle_discovery_request(self, http_request, body):
        name = self.upstream.models[0]
        is_loaded = any(request.body["model"] == name for request in self.upstream.requests)
        if (http_request.path, self.lm_studio) == ("/api/v1/models", "0.4"):
            loaded = [{"id": name, "config": {"context_length": self.upstream.window}}] if is_loaded else []
            return {"models": [{"key": name, "max_context_length": 131072, "loaded_instances": loaded}]}
        if (http_request.path, self.lm_studio) == ("/api/v0/models", "0.3"):
            loaded = {"state": "loaded", "loaded_context_length": self.upstream.window} if is_loaded else {}
            return {"data": [{"id": name, "max_context_length": 131072, "state": "not-loaded", **loaded}]}
        return super().handle_discovery_request(http_request, body) or {
            "error": "Unexpected endpoint or method."
        }

    def check_context_limit(self, request, max_tokens, window):
        truncate_prompt(self, request, request.body["messages"])
