"""Store the open documents and compute the data that the inspector page requests."""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property, lru_cache

import msgspec

from compactd.checks.compaction_item import decode_item_content
from compactd.checks.findings import check_conversation, serialize_problem
from compactd.checks.repair import RepairResult, repair_conversation
from compactd.checks.source_mapping import get_display_json
from compactd.errors import ApiError
from compactd.formats import Conversation, FileFormat, conversation_from
from compactd.formats.unknown_text import quote_name
from compactd.history.messages import Json, omit_keys
from compactd.history.signing import Signer
from compactd.inspector.comparison import ComparedFile, compare_files
from compactd.inspector.json_listing import JsonListing
from compactd.inspector.text_search import extract_excerpt, find_search_hits
from compactd.inspector.timeline import OVERHEAD_PARTS, DisplayBlock
from compactd.runtime.compact_function import Result, compact_conversation
from compactd.runtime.compaction_options import CompactionOptions
from compactd.runtime.settings import Settings

MAX_OPEN_DOCUMENTS = 6
_MAX_CONTAINER_CHARS = 200_000


class Document:
    """An open conversation file with its cached analysis."""

    def __init__(
        self, name: str, conversation: Conversation, signer: Signer | None, betas: Sequence[str]
    ) -> None:
        # The ID grants read access, so other local users must not be able to guess it.
        self.id = secrets.token_urlsafe(16)
        self.name = name
        self.conversation = conversation
        self.signer = signer
        self.betas = betas
        self.compared_file = ComparedFile(conversation)
        self.timeline = self.compared_file.timeline
        # The preview, its messages and the download all request the same compaction.
        self.get_compaction = lru_cache(maxsize=1)(self._run_compaction)

    @cached_property
    def _listing(self) -> JsonListing:
        return JsonListing(get_display_json(self.conversation))

    @cached_property
    def _findings(self) -> dict[str, list[Json]]:
        report = check_conversation(self.conversation, self.signer, self.betas)
        repair = self.repair_file() if report.problems else None
        return {
            severity: [
                {
                    **serialize_problem(problem),
                    "line": self._listing.find_line_index(problem.path),
                    "repaired": severity == "bad" and repair and repair.is_fixed(problem),
                }
                for problem in problems
            ]
            for severity, problems in (("bad", report.problems), ("unsure", report.not_checked))
        }

    @cached_property
    def _line_annotations(self) -> dict[int, Json]:
        annotations: dict[int, Json] = {}
        for severity, findings in self._findings.items():
            for finding in findings:
                annotation = annotations.setdefault(finding["line"], {"severity": severity, "remarks": []})
                if annotation["severity"] == severity:
                    annotation["remarks"].append(finding["message"])
        return annotations

    def build_overview(self) -> Json:
        """Return the page's initial JSON payload: the timeline and the validation findings."""
        kind = self.conversation.kind
        return {
            "id": self.id,
            "name": self.name,
            "kind": kind,
            "translated": kind.is_log or kind is FileFormat.STREAM,
            "notes": self.conversation.notes,
            "timeline": omit_keys(vars(self.timeline), "contents"),
            "lines": len(self._listing),
            "problems": self._findings["bad"],
            "not_checked": self._findings["unsure"],
        }

    def get_lines(self, start: int, count: int) -> list[Json]:
        """Return up to `count` formatted JSON lines from index `start`, each with its findings."""
        lines = enumerate(self._listing.get_lines(start, count), start)
        return [{**line.to_json(), **self._line_annotations.get(index, {})} for index, line in lines]

    def get_line(self, index: int) -> Json:
        """Return the path and the complete value of the line at `index`."""
        for line in self._listing.get_lines(index, 1):
            text = line.format_value()
            if len(text) > _MAX_CONTAINER_CHARS and not isinstance(line.value, str):
                text = "This value is too large to display. Select one of its lines."
            item = decode_item_content(line.value) if line.key == "encrypted_content" else None
            return {"path": ".".join(map(str, line.path)), "key": line.key, "value": text, "item": item}
        raise ApiError(
            404, f"Line index {index} is out of range: the listing has {len(self._listing)} lines."
        )

    def get_message(self, index: int) -> list[Json]:
        """Return the display blocks of the message at `index`."""
        return [block._asdict() for block in self._get_blocks(index)]

    def get_excerpt(self, index: int, phrase: str, hit_index: int = 0) -> str:
        """Return the text around occurrence `hit_index` of `phrase` in the message at `index`."""
        return extract_excerpt(phrase, _extract_search_texts(self._get_blocks(index)), hit_index)

    def _get_blocks(self, index: int) -> list[DisplayBlock]:
        if index >= len(self.timeline.contents):
            raise ApiError(
                404,
                f"Message index {index} is out of range: the file has "
                f"{len(self.timeline.contents)} messages.",
            )
        return self.timeline.contents[index]

    def search_messages(self, phrase: str) -> Json:
        """Return the messages that contain `phrase` in their text or in the name of a called tool."""
        return find_search_hits(phrase, map(_extract_search_texts, self.timeline.contents))

    def search_lines(self, phrase: str) -> Json:
        """Return the formatted JSON lines that contain `phrase`."""
        return find_search_hits(phrase, self._listing.iter_search_texts())

    def build_comparison(self, later: "Document") -> Json:
        """Return the comparison with `later`, a later state of the same conversation."""
        result = compare_files(self.compared_file, later.compared_file)
        parts = later.timeline.parts
        if later.conversation.kind.is_response:
            parts = {
                **{part: size for part, size in self.timeline.parts.items() if part in OVERHEAD_PARTS},
                **parts,
            }
        losses = {
            index: {"phrases": phrases, "excerpt": self.get_excerpt(index, phrases[0])}
            for index, phrases in result.losses.items()
        }
        tail = [row for row in later.timeline.rows if row.section != "dropped" and row.label != "summary"]
        fields = omit_keys(msgspec.to_builtins(result), "losses")
        return {**fields, "losses": losses, "after_parts": parts, "tail": tail}

    def repair_file(self, summarized_count: int = 0) -> RepairResult:
        """Return the `RepairResult` for this document, dropping its first `summarized_count` messages."""
        return repair_conversation(self.conversation, self.signer, self.betas, summarized_count)

    def _run_compaction(self, budget: int, keep_turns: int) -> Result:
        """Return an extractive compaction with the given `budget` and `keep_turns`."""
        # Ignore environment variables: they may configure an upstream, and the inspector must stay offline.
        options = CompactionOptions.from_arguments(
            Settings.from_options({"budget": budget}), keep_turns, instructions=None
        )
        return compact_conversation(self.conversation, options)

    def replace_body(self, body: Json) -> "Document":
        """Return a document for `body` with this document's name and settings."""
        return Document(self.name, conversation_from(body), self.signer, self.betas)


def _extract_search_texts(blocks: list[DisplayBlock]) -> list[str]:
    names = [block.label for block in blocks if block.part == "tool calls"]
    return [*names, *(block.text for block in blocks)]


class OpenDocuments:
    """An in-memory LRU cache of documents."""

    def __init__(self, signer: Signer | None, betas: Sequence[str] = ()) -> None:
        self._signer = signer
        self._betas = betas
        self._documents: OrderedDict[str, Document] = OrderedDict()
        self._lock = threading.Lock()

    def add_document(self, name: str, conversation: Conversation) -> Document:
        """Add `conversation`, and evict the least recently used document above `MAX_OPEN_DOCUMENTS`."""
        document = Document(name, conversation, self._signer, self._betas)
        with self._lock:
            self._documents[document.id] = document
            if len(self._documents) > MAX_OPEN_DOCUMENTS:
                self._documents.popitem(last=False)
        return document

    def __getitem__(self, document_id: str) -> Document:
        with self._lock:
            if document_id not in self._documents:
                raise ApiError(
                    404,
                    f"Document {quote_name(document_id)} is no longer open "
                    f"(cache limit: {MAX_OPEN_DOCUMENTS} documents). Reopen the file.",
                )
            self._documents.move_to_end(document_id)
            return self._documents[document_id]
