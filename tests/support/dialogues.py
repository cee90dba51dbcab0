"""A common interface for running a conversation in each client API through the official SDKs."""

import json
from dataclasses import dataclass

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState

TOOL_SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
API_ERRORS = (anthropic.APIError, openai.APIError)


@dataclass
class Turn:
    text: str
    tool_calls: list  # (name, input) pairs.
    is_truncated: bool
    usage: tuple  # Total input, output and cached input token counts.


def make_data_url(image):
    return f"data:{image['source']['media_type']};base64,{image['source']['data']}"


class Dialogue:
    """A client-side history. `request_reply` appends the reply, and `add_tool_results` the results."""

    def __init__(self, client, model="test-model", streamed=False):
        self.client, self.model, self.streamed = client, model, streamed
        self.history = []
        self.options = {}
        self.pending_call_ids = []

    def add_message(self, text, role="user"):
        self.history.append({"role": role, "content": text})

    def build_body(self):
        return {"model": self.model, self.max_tokens_key: 500, self.history_key: self.history, **self.options}


class MessagesDialogue(Dialogue):
    path, max_tokens_key, history_key = "/v1/messages", "max_tokens", "messages"

    @staticmethod
    def make_client(url, key):
        return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)

    def set_system_prompt(self, text):
        self.options["system"] = text

    def set_tool(self, name):
        self.options["tools"] = [{"name": name, "input_schema": TOOL_SCHEMA}]

    def enable_thinking(self):
        self.options["thinking"] = {"type": "adaptive"}

    def add_image(self, text, image):
        self.add_message([{"type": "text", "text": text}, image])

    def add_tool_results(self, *outputs):
        pairs = zip(self.pending_call_ids, outputs, strict=True)
        self.add_message(
            [{"type": "tool_result", "tool_use_id": call_id, "content": output} for call_id, output in pairs]
        )

    def request_reply(self):
        if self.streamed:
            with self.client.beta.messages.stream(**self.build_body()) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.client.beta.messages.create(**self.build_body())
        self.add_message(reply.to_dict(mode="json", warnings=False)["content"], "assistant")
        calls = [block for block in reply.content if block.type == "tool_use"]
        self.pending_call_ids = [call.id for call in calls]
        cached_tokens = reply.usage.cache_read_input_tokens or 0
        return Turn(
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            reply.stop_reason == "max_tokens",
            (reply.usage.input_tokens + cached_tokens, reply.usage.output_tokens, cached_tokens),
        )


class OpenAIDialogue(Dialogue):
    @staticmethod
    def make_client(url, key):
        return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


class ChatDialogue(OpenAIDialogue):
    path, max_tokens_key, history_key = "/v1/chat/completions", "max_completion_tokens", "messages"

    def set_system_prompt(self, text):
        self.add_message(text, "system")

    def set_tool(self, name):
        self.options["tools"] = [{"type": "function", "function": {"name": name, "parameters": TOOL_SCHEMA}}]

    def enable_thinking(self):
        self.options["reasoning_effort"] = "low"

    def add_image(self, text, image):
        self.add_message(
            [
                {"type": "text", "text": text},
                {"type": "image_url", "image_url": {"url": make_data_url(image)}},
            ]
        )

    def add_tool_results(self, *outputs):
        pairs = zip(self.pending_call_ids, outputs, strict=True)
        self.history += [
            {"role": "tool", "tool_call_id": call_id, "content": output} for call_id, output in pairs
        ]

    def request_reply(self):
        if self.streamed:
            with self.client.chat.completions.create(
                **self.build_body(), stream=True, stream_options={"include_usage": True}
            ) as stream:
                state = ChatCompletionStreamState()
                for chunk in stream:
                    state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**self.build_body())
        message, usage = reply.choices[0].message, reply.usage
        calls = [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or []]
        assistant_message = {"role": "assistant", "content": message.content, **message.model_extra}
        if calls:
            assistant_message["tool_calls"] = [
                {"id": call, "type": "function", "function": {"name": name, "arguments": arguments}}
                for call, name, arguments in calls
            ]
        self.history.append(assistant_message)
        self.pending_call_ids = [call for call, _, _ in calls]
        return Turn(
            message.content or "",
            [(name, json.loads(arguments)) for _, name, arguments in calls],
            reply.choices[0].finish_reason == "length",
            (usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens),
        )


class ResponsesDialogue(OpenAIDialogue):
    path, max_tokens_key, history_key = "/v1/responses", "max_output_tokens", "input"

    def add_message(self, text, role="user"):
        self.history.append({"type": "message", "role": role, "content": text})

    def set_system_prompt(self, text):
        self.options["instructions"] = text

    def set_tool(self, name):
        self.options["tools"] = [
            {"type": "function", "name": name, "parameters": TOOL_SCHEMA, "strict": False}
        ]

    def enable_thinking(self):
        self.options["reasoning"] = {"effort": "low", "summary": "auto"}

    def add_image(self, text, image):
        image_part = {"type": "input_image", "image_url": make_data_url(image), "detail": "auto"}
        self.add_message([{"type": "input_text", "text": text}, image_part])

    def add_tool_results(self, *outputs):
        pairs = zip(self.pending_call_ids, outputs, strict=True)
        self.history += [
            {"type": "function_call_output", "call_id": call_id, "output": output}
            for call_id, output in pairs
        ]

    def request_reply(self):
        reply = (
            self._stream_response() if self.streamed else self.client.responses.create(**self.build_body())
        )
        self.history += [item.to_dict() for item in reply.output]
        calls = [item for item in reply.output if item.type == "function_call"]
        self.pending_call_ids = [call.call_id for call in calls]
        usage = reply.usage
        return Turn(
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            reply.status == "incomplete",
            (usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens),
        )

    def _stream_response(self):
        with self.client.responses.create(**self.build_body(), stream=True) as stream:
            events = list(stream)
        reply = events[-1].response
        if events[-1].type == "response.failed":
            raise openai.APIError(reply.error.message, stream.response.request, body=reply.error.to_dict())
        # The SDK's stream accumulator raises if the event order is invalid.
        state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
        for event in events:
            state.handle_event(event)
        sequence_numbers = [event.sequence_number for event in events]
        assert sequence_numbers == sorted(set(sequence_numbers))
        completed_items = [event.item for event in events if event.type == "response.output_item.done"]
        assert completed_items == reply.output
        assert (
            "".join(event.delta for event in events if event.type == "response.output_text.delta")
            == reply.output_text
        )
        return reply


DIALOGUES = {"messages": MessagesDialogue, "chat": ChatDialogue, "responses": ResponsesDialogue}
