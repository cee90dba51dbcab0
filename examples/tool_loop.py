"""An agent that reads files in the working directory, using a durable session with automatic compaction.

    python examples/tool_loop.py MODEL "Which files mention a deadline?"

The client reads ANTHROPIC_API_KEY and ANTHROPIC_BASE_URL from the environment. Run the script again to ask a
follow-up question, or without a question to resume an interrupted run.
"""

import sys
from pathlib import Path

import anthropic

import compactd

MAX_FILE_CHARS = 20_000
READ_TOOL = {
    "name": "read",
    "description": "Read a file, or list a directory, below the current directory.",
    "input_schema": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
}


def read_path(name: str) -> str:
    path = Path(name).resolve()
    if not path.is_relative_to(Path.cwd()) or any(
        part.startswith(".") for part in path.relative_to(Path.cwd()).parts
    ):
        raise PermissionError("The path is hidden or outside the current directory.")
    if path.is_dir():
        return "\n".join(sorted(child.name for child in path.iterdir()))
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(MAX_FILE_CHARS)


def run_tool_call(session: compactd.Session, call: dict) -> dict:
    if call["name"] == compactd.RECALL_TOOL["name"]:
        return session.answer_recall(call)
    result = {"type": "tool_result", "tool_use_id": call["id"]}
    try:
        return {**result, "content": read_path(call["input"].get("path", "."))}
    except OSError as error:
        return {**result, "content": str(error), "is_error": True}


def main(model: str, question: str | None = None) -> None:
    with compactd.Session(
        compactd.wrap(anthropic.Anthropic()),
        model=model,
        tools=[READ_TOOL, compactd.RECALL_TOOL],
        id=f"tool-loop {Path.cwd()}",
        on_compaction=lambda event: print(
            f"[compacted: {event.tokens_before} to {event.tokens_after} tokens]"
        ),
    ) as session:
        while content := question or [run_tool_call(session, call) for call in session.pending_calls]:
            question = None
            with session.stream(content) as stream:
                for text in stream.text_stream:
                    print(text, end="", flush=True)
            print()
        session.wait()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
