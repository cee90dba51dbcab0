"""A fake Claude API for a model without native compaction."""

import hashlib
import itertools
import json
import re
import secrets

from tests.support.fake_common import encode_sse, require_condition, require_known_keys, split_stream_deltas

FIELDS = {
    *("model", "messages", "max_tokens", "system", "tools", "tool_choice", "thinking", "stream", "metadata"),
    *("stop_sequences", "output_config", "cache_control", "service_tier", "container", "mcp_servers"),
}
SAMPLING_FIELDS = {"temperature", "top_p", "top_k"}
BLOCK_KEYS = {
    "text": {"text", "citations"},
    "image": {"source"},
    "document": {"source", "title", "context", "citations"},
    "search_result": {"source", "title", "content", "citations"},
    "tool_use": {"id", "name", "input", "caller", "toolset_name"},
    "tool_result": {"tool_use_id", "content", "is_error", "toolset_name"},
    "thinking": {"thinking", "signature"},
    "compaction": {"content", "signature", "encrypted_content", "tool_changes"},
}
ROLE_BY_BLOCK_TYPE = {
    "tool_use": "assistant",
    "thinking": "assistant",
    "tool_result": "user",
    "image": "user",
}
THINKING_TYPES = ("thinking", "redacted_thinking")
ON_DEMAND_BETA = "compact-2026-09-04"
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def get_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def compute_digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def flatten_blocks(content):
    for block in get_blocks(content):
        yield block
        if block["type"] in ("tool_result", "search_result"):
            yield from flatten_blocks(block.get("content"))


def extract_text(content):
    def get_block_text(block):
        if block["type"] == "tool_use":
            return f"{block['name']} {json.dumps(block['input'], ensure_ascii=False)}"
        if block["type"] == "document" and block["source"]["type"] == "text":
            return block["source"]["data"]
        return block.get({"thinking": "thinking", "compaction": "content"}.get(block["type"], "text"))

    return "\n".join(filter(None, map(get_block_text, flatten_blocks(content))))


def compute_prefix_digest(body, end_index):
    """Return the digest of the prompt prefix that binds a thinking block in message `end_index`."""

    def normalize_block(block):
        return {key: value for key, value in block.items() if key != "cache_control" and value is not None}

    prefix_blocks = [
        (message["role"], normalize_block(block))
        for message in body["messages"][:end_index]
        for block in get_blocks(message.get("content"))
        if block["type"] not in THINKING_TYPES
    ]
    return compute_digest(
        [
            list(map(normalize_block, get_blocks(body.get("system")))),
            list(map(normalize_block, body.get("tools", []))),
            prefix_blocks,
        ]
    )


class AnthropicApi:
    stream_content_type = "text/event-stream"

    def __init__(self, upstream):
        self.upstream = upstream

    def get_generation_api(self, path, body):
        return self if path == "/v1/messages" else None

    def make_signed_block(self, content):
        return {"type": "compaction", "content": content, "signature": "Eu" + compute_digest(content)}

    def make_error_body(self, status, message):
        error_type = ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {
            "type": "error",
            "error": {"type": error_type, "message": message},
            "request_id": "req_standin",
        }

    def handle_discovery_request(self, http_request, body):
        if http_request.path.startswith("/v1/models/"):
            return self.make_model_info(http_request.path.removeprefix("/v1/models/"))
        if http_request.path != "/v1/models":
            return None
        names, after_id = self.upstream.models, http_request.query.get("after_id")
        remaining_names = names[names.index(after_id) + 1 :] if after_id else names
        page = remaining_names[: int(http_request.query.get("limit", 20))]
        page_bounds = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None}
        return {
            "data": list(map(self.make_model_info, page)),
            "has_more": len(page) < len(remaining_names),
            **page_bounds,
        }

    def make_model_info(self, name):
        supported, unsupported = {"supported": True}, {"supported": False}
        capabilities = {
            **dict.fromkeys(
                ("batch", "citations", "image_input", "pdf_input", "structured_outputs"), supported
            ),
            **dict.fromkeys(
                ("async_tools", "code_execution", "server_tools", "context_management"), unsupported
            ),
            "effort": {
                **unsupported,
                "low": unsupported,
                "medium": unsupported,
                "high": unsupported,
                "max": unsupported,
            },
            "thinking": {**supported, "types": {"adaptive": supported, "enabled": supported}},
            "compaction": None,
        }
        return {
            "type": "model",
            "id": name,
            "display_name": name,
            "created_at": "2026-01-01T00:00:00Z",
            "lifecycle": "active",
            "max_input_tokens": self.upstream.window if self.upstream.publish_window else None,
            "max_tokens": 64000,
            "capabilities": capabilities,
        }

    def validate_request(self, request):
        body = request.body
        messages = body.get("messages") or []
        all_blocks = [block for message in messages for block in flatten_blocks(message.get("content"))]
        preamble = [json.dumps(body["tools"]) if body.get("tools") else "", extract_text(body.get("system"))]
        image_count = sum(block["type"] == "image" for block in all_blocks)
        request.record_prompt(
            preamble,
            [extract_text(message.get("content")) for message in messages],
            image_count,
            self.upstream.count_tokens,
        )

        betas = {beta.strip() for beta in request.headers.get("anthropic-beta", "").split(",")}
        self.check_request_fields(body, request.headers.get("anthropic-version"))
        self.check_compaction_blocks(messages, all_blocks, betas)
        for index, message in enumerate(messages):
            self.check_message(message, f"messages.{index}", index == len(messages) - 1)
        self.check_message_order(messages)
        cacheable_items = [*all_blocks, *get_blocks(body.get("system")), *body.get("tools", []), body]
        breakpoint_count = sum(bool(item.get("cache_control")) for item in cacheable_items)
        require_condition(
            breakpoint_count <= 4,
            f"A maximum of 4 blocks with cache_control may be provided. Found {breakpoint_count}.",
        )
        self.check_thinking_blocks(request, betas)
        if window := self.upstream.window:
            input_tokens, max_tokens = request.prompt_tokens, body["max_tokens"]
            require_condition(
                input_tokens <= window, f"prompt is too long: {input_tokens} tokens > {window} maximum"
            )
            require_condition(
                input_tokens + max_tokens <= window,
                f"input length and `max_tokens` exceed context limit: "
                f"{input_tokens} + {max_tokens} > {window}, decrease input length or "
                "`max_tokens` and try again",
            )

    def check_request_fields(self, body, version):
        require_condition(version in ("2023-06-01", "2026-10-21"), "anthropic-version: header is required")
        require_known_keys(
            body,
            FIELDS | self.upstream.extra_fields | (SAMPLING_FIELDS if version == "2023-06-01" else set()),
            "",
        )
        for name in ("model", "messages", "max_tokens"):
            require_condition(body.get(name), f"{name}: Field required")
        require_condition(body["max_tokens"] >= 1, "max_tokens: Input should be greater than or equal to 1")
        thinking = body.get("thinking") or {}
        if thinking.get("type") == "enabled":
            budget = thinking["budget_tokens"]
            require_condition(budget >= 1024, "thinking.enabled.budget_tokens: Input should be at least 1024")
            require_condition(
                budget < body["max_tokens"], "`max_tokens` must be greater than `thinking.budget_tokens`"
            )
        is_tool_forced = (body.get("tool_choice") or {}).get("type") in ("any", "tool")
        require_condition(
            body.get("tools") or not is_tool_forced, "tool_choice may only be specified while providing tools"
        )
        names = [tool["name"] for tool in body.get("tools", []) if "name" in tool]
        require_condition(len(set(names)) == len(names), "tools: Tool names must be unique.")

    def check_compaction_blocks(self, messages, all_blocks, betas):
        compaction_blocks = [block for block in all_blocks if block["type"] == "compaction"]
        for block in compaction_blocks:
            require_condition(
                ON_DEMAND_BETA in betas, f"`compaction` blocks require anthropic-beta: {ON_DEMAND_BETA}"
            )
            expected_signature = self.make_signed_block(block["content"])["signature"]
            require_condition(
                block.get("signature") == expected_signature, "Invalid `signature` in `compaction` block"
            )
            require_condition(
                block is get_blocks(messages[0]["content"])[0], "A `compaction` block must come first"
            )
        unsupported_betas = {
            "compact-2026-01-12",
            "context-management-2025-06-27",
            *([] if compaction_blocks else [ON_DEMAND_BETA]),
        }
        require_condition(
            not betas & unsupported_betas,
            f"Unexpected value(s) {betas & unsupported_betas} for the `anthropic-beta` header",
        )

    def check_message(self, message, path, is_last):
        role = message["role"]
        require_condition(role in ("user", "assistant", "system"), f"{path}.role: Unexpected role")
        require_known_keys(
            message, {"role", "content", *(("clear_at", "output_config") * (role == "system"))}, f"{path}."
        )
        if not message.get("content"):
            may_be_empty = (is_last and role == "assistant") or message.get("output_config")
            require_condition(may_be_empty, f"{path}: all messages must have non-empty content")
            return
        for block in flatten_blocks(message.get("content")):
            block_type = block["type"]
            if block_type in BLOCK_KEYS:
                require_known_keys(
                    block, {"type", "cache_control", *BLOCK_KEYS[block_type]}, f"{path}.content.{block_type}."
                )
            require_condition(
                ROLE_BY_BLOCK_TYPE.get(block_type, role) == role,
                f"{path}: `{block_type}` blocks are not for this role",
            )
        for block in get_blocks(message.get("content")):
            if block["type"] == "text":
                require_condition(
                    block["text"].strip(), f"{path}: text content blocks must contain non-whitespace text"
                )
            if block["type"] == "tool_use":
                require_condition(
                    re.fullmatch(r"[\w-]+", block["id"], re.ASCII), f"{path}: tool_use.id: bad pattern"
                )

    def check_message_order(self, messages):
        pending_ids, seen_ids, previous_role = set(), set(), None
        for role, group in itertools.groupby(messages, lambda message: message["role"]):
            content = [block for message in group for block in get_blocks(message.get("content"))]
            if role == "system":
                require_condition(previous_role, "messages.0: use the top-level `system` parameter")
            require_condition(
                previous_role != "system" or role == "assistant", "a `system` message must precede a reply"
            )
            result_ids = [block["tool_use_id"] for block in content if block["type"] == "tool_result"]
            require_condition(
                set(result_ids) <= pending_ids, "unexpected `tool_use_id` found in `tool_result` blocks"
            )
            require_condition(
                len(set(result_ids)) == len(result_ids), "each tool_use must have a single result"
            )
            leading_ids = {block.get("tool_use_id") for block in content[: len(pending_ids)]}
            require_condition(
                leading_ids == pending_ids,
                "`tool_use` ids were found without `tool_result` blocks right after",
            )
            pending_ids = {block["id"] for block in content if block["type"] == "tool_use"}
            require_condition(not pending_ids & seen_ids, "`tool_use` ids must be unique")
            seen_ids |= pending_ids
            previous_role = role
        require_condition(
            not pending_ids, "`tool_use` ids were found without `tool_result` blocks right after"
        )

    def check_thinking_blocks(self, request, betas):
        binding = (request.body.get("thinking") or {}).get("block_binding")
        has_beta = "thinking-binding-controls-2026-08-01" in betas
        require_condition(has_beta or not binding, "thinking.block_binding: Extra inputs are not permitted")
        drops_mismatches = (binding or {}).get("prefix_mismatch_behavior") == "drop_block"
        for index, message in enumerate(request.body["messages"]):
            for block_index, block in enumerate(get_blocks(message.get("content"))):
                if block["type"] != "thinking":
                    continue
                path, signature = f"messages.{index}.content.{block_index}", block.get("signature") or ""
                error_message = f"{path}: Invalid `signature` in `thinking` block"
                require_condition(signature and not signature.startswith("compactd"), error_message)
                if signature.startswith("Et."):
                    require_condition(
                        signature.split(".")[1] == compute_digest(block["thinking"]), error_message
                    )
                if self.upstream.binds_thinking and not signature.endswith(
                    compute_prefix_digest(request.body, index)
                ):
                    require_condition(
                        drops_mismatches, f"{error_message}. The block is bound to a different conversation."
                    )
                    request.dropped_thinking.append(path)

    def build_response(self, request, reply):
        body, content = request.body, []
        if reply.thinking is not None:
            signature = f"Et.{compute_digest(reply.thinking)}.{compute_prefix_digest(body, None)}"
            content.append({"type": "thinking", "thinking": reply.thinking, "signature": signature})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        for name, arguments in reply.tool_calls:
            call_id = f"toolu_{secrets.token_hex(8)}"
            content.append({"type": "tool_use", "id": call_id, "name": name, "input": arguments})
        message = {
            "id": f"msg_{secrets.token_hex(8)}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": reply.effective_stop_reason,
            "stop_sequence": body["stop_sequences"][0] if reply.stop_reason == "stop_sequence" else None,
            "stop_details": {"type": "refusal", "category": "cyber"}
            if reply.stop_reason == "refusal"
            else None,
        }
        if reply.usage is not False:
            input_tokens, output_tokens, cached_tokens = reply.get_token_counts(
                request, self.upstream.count_tokens
            )
            cache_usage = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": cached_tokens}
            message["usage"] = {"input_tokens": input_tokens, "output_tokens": output_tokens, **cache_usage}
        if "thinking-binding-controls" in request.headers.get("anthropic-beta", ""):
            message["input_transformations"] = [
                {"type": "thinking_dropped", "path": path, "reason": "prefix_binding_mismatch"}
                for path in request.dropped_thinking
            ]
        return message

    def build_frames(self, request, reply):
        events = list(self.generate_events(self.build_response(request, reply)))
        return [encode_sse(event, event["type"]) for event in (events[:-3] if reply.disconnects else events)]

    def generate_events(self, message):
        stop_fields = {key: message[key] for key in ("stop_reason", "stop_sequence", "stop_details")}
        initial_message, final_fields = {**message, **dict.fromkeys(stop_fields), "content": []}, {}
        if usage := message.get("usage"):
            initial_message["usage"] = {**usage, "output_tokens": 1}
            final_fields["usage"] = {"output_tokens": usage["output_tokens"]}
        yield {"type": "message_start", "message": initial_message}
        yield {"type": "ping"}
        for index, block in enumerate(message.get("content")):
            block_type = block["type"]
            if block_type == "tool_use":
                empty_fields, chunks = {"input": {}}, split_stream_deltas(json.dumps(block["input"]))
                deltas = [{"type": "input_json_delta", "partial_json": chunk} for chunk in chunks]
            else:
                empty_fields = {key: "" for key in block if key != "type"}
                deltas = [
                    {"type": f"{block_type}_delta", block_type: chunk}
                    for chunk in split_stream_deltas(block[block_type])
                ]
            if block_type == "thinking":
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
            yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty_fields}}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": stop_fields, **final_fields}
        yield {"type": "message_stop"}
