"""A fake upstream for all three APIs with negligible CPU cost: `fake_upstream.py PORT`.

`POST /configure` overrides the values in `DEFAULT_CONFIG`.
"""

import asyncio
import sys
from contextlib import nullcontext

import msgspec
from aiohttp import web

DEFAULT_CONFIG = {
    "summary_seconds": 0,
    "reply_seconds": 0,
    "deltas": 5,
    "delta_seconds": 0,
    "is_serial": False,
}
SUMMARY = (
    "<summary>The user is working through a list of changes. The next step is to run the tests.</summary>"
)

config = dict(DEFAULT_CONFIG)
serial_lock = asyncio.Lock()


class Request(msgspec.Struct):
    model: str
    messages: list[msgspec.Raw]
    stream: bool = False


async def handle_config_request(http_request):
    config.update(DEFAULT_CONFIG | await http_request.json())
    return web.Response()


async def handle_chat_completion(http_request):
    data = await http_request.read()
    request = msgspec.json.decode(data, type=Request)
    is_summary = b"<summary>" in bytes(request.messages[-1])[-1500:]
    async with serial_lock if config["is_serial"] else nullcontext():
        await asyncio.sleep(config["summary_seconds" if is_summary else "reply_seconds"])
    base_fields = {"id": "chatcmpl-1", "created": 1, "model": request.model}
    usage = {"prompt_tokens": len(data) // 4, "completion_tokens": 20, "total_tokens": len(data) // 4 + 20}
    if request.stream:
        return await stream_chat_completion(http_request, base_fields, usage, is_summary)
    message = {"role": "assistant", "content": SUMMARY if is_summary else "Done."}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return web.json_response(
        {**base_fields, "object": "chat.completion", "choices": [choice], "usage": usage}
    )


async def stream_chat_completion(http_request, base_fields, usage, is_summary):
    def encode_chunk(delta, finish_reason=None, **extra_fields):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        chunk = {**base_fields, "object": "chat.completion.chunk", "choices": [choice], **extra_fields}
        return b"data: %b\n\n" % msgspec.json.encode(chunk)

    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(http_request)
    await response.write(encode_chunk({"role": "assistant", "content": SUMMARY if is_summary else ""}))
    for index in range(0 if is_summary else config["deltas"]):
        await response.write(encode_chunk({"content": f" word{index}"}))
        if config["delta_seconds"]:
            await asyncio.sleep(config["delta_seconds"])
    await response.write(encode_chunk({}, "stop", usage=usage) + b"data: [DONE]\n\n")
    return response


def build_sse_response(*events):
    body = b"".join(
        b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event)) for event in events
    )
    return web.Response(body=body, content_type="text/event-stream")


async def handle_messages_request(http_request):
    """Respond to a Messages request, always with a stream."""
    usage = {"input_tokens": len(await http_request.read()) // 4, "output_tokens": 2}
    base_fields = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "model",
        "content": [],
        "usage": usage,
    }
    return build_sse_response(
        {"type": "message_start", "message": base_fields},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *[{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": " word"}}] * 5,
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    )


async def handle_responses_request(http_request):
    """Respond to a Responses request, always with a stream."""
    tokens = len(await http_request.read()) // 4
    usage = {"input_tokens": tokens, "output_tokens": 5, "total_tokens": tokens + 5}
    base_fields = {
        "id": "resp_1",
        "object": "response",
        "model": "model",
        "status": "in_progress",
        "output": [],
    }
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "in_progress", "content": []}
    completed_item = {
        **item,
        "status": "completed",
        "content": [{"type": "output_text", "text": " word" * 5}],
    }
    delta_location = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    return build_sse_response(
        {"type": "response.created", "response": base_fields},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        *[{"type": "response.output_text.delta", **delta_location, "delta": " word"}] * 5,
        {"type": "response.output_item.done", "output_index": 0, "item": completed_item},
        {
            "type": "response.completed",
            "response": {**base_fields, "status": "completed", "output": [completed_item], "usage": usage},
        },
    )


if __name__ == "__main__":
    app = web.Application(client_max_size=2**28)
    app.add_routes(
        [
            web.post("/configure", handle_config_request),
            web.post("/v1/chat/completions", handle_chat_completion),
        ]
    )
    app.add_routes(
        [
            web.post("/v1/messages", handle_messages_request),
            web.post("/v1/responses", handle_responses_request),
        ]
    )
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None, access_log=None, backlog=2048)
