"""A fake OpenAI Responses API that does not store responses."""

import base64
import hashlib
import json
import secrets

from tests.support.fake_common import (
    RejectionError,
    encode_sse,
    require_condition,
    require_known_keys,
    split_stream_deltas,
)
from tests.support.fake_openai import OpenAIApi

FIELDS = {
    *("model", "input", "instructions", "stream", "stream_options", "store", "include", "max_output_tokens"),
    *("temperature", "top_p", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"),
    *("truncation", "metadata", "prompt_cache_key", "client_metadata", "service_tier", "user"),
}
ITEM_KEYS = {
    "message": ("role", "content", "phase"),
    "reasoning": ("summary", "content", "encrypted_content"),
    "function_call": ("call_id", "name", "namespace", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "namespace", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "compaction": ("encrypted_content",),
    "additional_tools": ("role", "tools"),
}
PART_KEYS = {
    "input_text": ("text",),
    "input_image": ("image_url", "detail"),
    "input_file": ("filename", "file_data"),
    "output_text": ("text", "annotations", "logprobs"),
    "refusal": ("refusal",),
}
INCOMPLETE_REASONS = {
    "max_tokens": "max_output_tokens",
    "model_context_window_exceeded": "max_output_tokens",
    "refusal": "content_filter",
}
OVERFLOW_MESSAGE = (
    "Your input exceeds the context window of this model. Please adjust your input and try again."
)


def encrypt_content(item_id, text):
    """Return `text` as encrypted content that is valid only for `item_id`."""
    return hashlib.sha256(item_id.encode()).hexdigest()[:8] + base64.b64encode(text.encode()).decode()


def decrypt_content(item):
    content = item["encrypted_content"]
    is_valid = content.startswith(encrypt_content(item.get("id", ""), ""))
    require_condition(is_valid, f"The encrypted content for item {item.get('id')} could not be verified.")
    return base64.b64decode(content[8:]).decode()


def get_content_parts(item):
    content = item.get("content") or item.get("output") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def extract_text(item):
    if item.get("type") == "reasoning":
        require_condition(item.get("encrypted_content"), f"Item with id '{item.get('id')}' not found.")
        return decrypt_content(item)
    if "name" in item:
        return f"{item['name']} {item.get('arguments', item.get('input'))}"
    return "\n".join(part["text"] for part in get_content_parts(item) if "text" in part)


def reject_output_limit(upstream):
    """Make `upstream` reject `max_output_tokens`, as ChatGPT's Codex backend does."""
    validate_request = upstream.api.validate_request

    def validate_no_output_limit(request):
        if "max_output_tokens" in request.body:
            message = "Unsupported parameter: max_output_tokens"
            raise RejectionError(message, body={"detail": message})
        validate_request(request)

    upstream.api.validate_request = validate_no_output_limit


class ResponsesApi(OpenAIApi):
    def get_generation_api(self, path, body):
        return self if path == "/v1/responses" else None

    def make_model_info(self, name):
        return {**super().make_model_info(name), "context_length": self.published_window}

    def validate_request(self, request):
        self.check_body(request)
        if self.upstream.window and request.prompt_tokens >= self.upstream.window:
            body = self.make_error_body(400, OVERFLOW_MESSAGE, param="input", code="context_length_exceeded")
            rejection = RejectionError(OVERFLOW_MESSAGE, body=body)
            if request.body.get("stream"):  # OpenAI reports this error inside the stream.
                created_event = {"type": "response.created", "response": self.make_initial_response(request)}
                rejection.frames = list(self.encode_events([created_event, {"type": "error", **body}]))
            raise rejection

    def check_body(self, request):
        body = request.body
        items = (
            [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        )
        preamble = [body.get("instructions"), json.dumps(body["tools"]) if body.get("tools") else ""]
        attachment_count = sum(
            part["type"] in ("input_image", "input_file")
            for item in items
            for part in get_content_parts(item)
        )
        request.record_prompt(
            preamble, list(map(extract_text, items)), attachment_count, self.upstream.count_tokens
        )
        require_known_keys(body, FIELDS | self.upstream.extra_fields, "")
        require_condition(body["model"] and items, "`model` and `input` are required")
        require_condition(body.get("store") is False, "This organization may not store responses.")
        require_condition(
            body.get("stream") or "stream_options" not in body, "`stream_options` needs `stream`"
        )
        minimum_error = "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16."
        require_condition(
            body.get("max_output_tokens") is None or body["max_output_tokens"] >= 16, minimum_error
        )
        for tool in body.get("tools") or []:
            require_condition(
                tool["type"] != "function" or "name" in tool, "Missing required parameter: 'tools.name'."
            )
        pending_ids = set()
        for index, item in enumerate(items):
            self.check_input_item(item, f"input.{index}.")
            if item.get("type", "").endswith("_call"):
                pending_ids.add(item["call_id"])
            elif "call_id" in item:
                require_condition(
                    item["call_id"] in pending_ids, "No tool call found for function call output."
                )
                pending_ids.remove(item["call_id"])
            elif item.get("type") == "reasoning":
                next_item = items[index + 1] if index + 1 < len(items) else {}
                is_followed = (
                    next_item.get("role") == "assistant" or "name" in next_item or "summary" in next_item
                )
                require_condition(
                    is_followed, "Item of type 'reasoning' was provided without its following item."
                )
        require_condition(not pending_ids, "No tool output found for function call.")

    def check_input_item(self, item, path):
        type_name = item.get("type", "message")
        require_condition(type_name in ITEM_KEYS, f"{path}type: Invalid value")
        require_known_keys(item, {"type", "id", "status", *ITEM_KEYS[type_name]}, path)
        require_condition(
            type_name != "reasoning" or isinstance(item["summary"], list), f"{path}summary: Invalid type"
        )
        require_condition(isinstance(item.get("arguments", ""), str), f"{path}arguments: expected a string")
        require_condition(len(item.get("call_id", "")) <= 64, f"{path}call_id: string too long")
        if type_name != "message":
            return
        require_condition(
            item["role"] in ("user", "assistant", "system", "developer"), f"{path}role: Invalid value"
        )
        for part in [] if isinstance(item["content"], str) else item["content"]:
            is_input = part["type"].startswith("input_")
            require_condition(
                is_input != (item["role"] == "assistant"), f"{path}content: Invalid value for this role"
            )
            require_known_keys(part, {"type", *PART_KEYS[part["type"]]}, f"{path}content.")

    def make_initial_response(self, request):
        settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "store": False}
        identity = {"id": "resp_1", "object": "response", "created_at": 1767225600}
        return {**identity, **settings, "model": request.body["model"], "status": "in_progress", "output": []}

    def generate_items(self, request, reply):
        if reply.thinking:
            item_id = f"rs_{secrets.token_hex(8)}"
            includes_summary = (request.body.get("reasoning") or {}).get("summary")
            summary = [{"type": "summary_text", "text": reply.thinking}] if includes_summary else []
            encrypted_content = encrypt_content(item_id, reply.thinking)
            yield {
                "type": "reasoning",
                "id": item_id,
                "summary": summary,
                "encrypted_content": encrypted_content,
            }
        if reply.text:
            part = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
            identity = {"type": "message", "id": f"msg_{secrets.token_hex(8)}", "status": "completed"}
            yield {**identity, "role": "assistant", "content": [part]}
        for call in self.make_tool_calls(reply):
            identity = {"type": "function_call", "id": f"fc_{secrets.token_hex(8)}", "status": "completed"}
            yield {**identity, "call_id": call["id"], **call["function"]}

    def build_response(self, request, reply):
        response = {
            **self.make_initial_response(request),
            "status": "completed",
            "output": list(self.generate_items(request, reply)),
        }
        if reason := INCOMPLETE_REASONS.get(reply.effective_stop_reason):
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        if reply.usage is not False:
            usage = self.make_usage(request, reply)
            response["usage"] = {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {**usage["prompt_tokens_details"], "cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage["total_tokens"],
            }
        return response

    def generate_item_events(self, item):
        def make_event(type_name, **fields):
            return {"type": f"response.{type_name}", "item_id": item["id"], **fields}

        initial_fields = {"summary": [], "content": [], "arguments": "", "encrypted_content": "unfinished"}
        yield {
            "type": "response.output_item.added",
            "item": {key: initial_fields.get(key, value) for key, value in item.items()},
        }
        for part in item.get("summary", []):
            yield make_event("reasoning_summary_part.added", summary_index=0, part={**part, "text": ""})
            for chunk in split_stream_deltas(part["text"]):
                yield make_event("reasoning_summary_text.delta", summary_index=0, delta=chunk)
            yield make_event("reasoning_summary_part.done", summary_index=0, part=part)
        for part in item.get("content", []):
            yield make_event("content_part.added", content_index=0, part={**part, "text": ""})
            for chunk in split_stream_deltas(part["text"]):
                yield make_event("output_text.delta", content_index=0, delta=chunk, logprobs=[])
            yield make_event("output_text.done", content_index=0, text=part["text"], logprobs=[])
            yield make_event("content_part.done", content_index=0, part=part)
        for chunk in split_stream_deltas(item.get("arguments", "")):
            yield make_event("function_call_arguments.delta", delta=chunk)
        yield {"type": "response.output_item.done", "item": item}

    def build_frames(self, request, reply):
        response = self.build_response(request, reply)
        events = [{"type": "response.created", "response": self.make_initial_response(request)}]
        for index, item in enumerate(response["output"]):
            events += [{**event, "output_index": index} for event in self.generate_item_events(item)]
        if not reply.disconnects:
            events.append({"type": f"response.{response['status']}", "response": response})
        return self.encode_events(events)

    def encode_events(self, events):
        return (
            encode_sse({**event, "sequence_number": number}, event["type"])
            for number, event in enumerate(events)
        )
