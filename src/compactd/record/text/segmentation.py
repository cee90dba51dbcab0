"""Splits text into passages, and links each passage to those that it depends on."""

import re

from compactd.record.layout import DECLINED_PREFIX, GAP
from compactd.record.models.candidates import Candidate, PassageFlag, TextKind
from compactd.record.text import lexicon
from compactd.record.text.sentences import MAX_SENTENCE_CHARS, is_prose, split_sentences, strip_bold_markers

_LIST_ITEM = re.compile(r"(?:[-*•+]|\d{1,2}[.)]|[A-Da-d][.)]) ")
_OPTION = re.compile(r"(?:- )?[A-Da-d][.)] ")
_HEADING = re.compile(r"^(?:#{1,6} +(.*)|\*\*([^*\n]{1,80})\*\*$)", re.MULTILINE)
_DECORATION = re.compile(r"\n(?:[-─=*_|: ]{3,}$|THOUGHT: |> |</?thinking>)", re.MULTILINE)
_FILE_LINK = re.compile(r"\[([^\[\]\n]{1,100})\]\((?!http)[^()\s]{1,300}\)")
_BLANK_LINES = re.compile(r"\n\s*\n")
_ATOMIC_BLOCK = re.compile(
    rf"(^(?:[ \t]*```(?s:.*?)(?:\n[ \t]*```|\Z)|{re.escape(DECLINED_PREFIX)}.*)\s*)", re.MULTILINE
)
_SENTENCE = re.compile(r"(?:[-*] )?[^\W\da-z_].{4,}[.!?。！？]|[^\x00-\u08ff].*", re.DOTALL)
QUESTION_MARKS = ("?", "？")
_COLONS = (":", "：")
_MAX_PASTED_PASSAGE_CHARS = 160  # Pasted lines are joined into passages of up to this many characters.

_MAX_FILLER_CHARS = 40
_MIN_ANNOUNCED_CHANGE_CHARS = 35
_MAX_TYPED_LINE_CHARS = 200  # A shorter one-sentence message always counts as typed.
_MIN_WRAPPED_LINE_CHARS = 50
_MIN_TOPIC_SENTENCE_CHARS = 40
_MIN_STANDALONE_LEAD_IN_CHARS = 90


def split_assistant_text(text: str, kind: TextKind) -> list[Candidate]:
    """Split assistant or tool `text` into passages of `kind` without Markdown markup, one per code block."""
    passages = []
    for index, part in enumerate(
        _ATOMIC_BLOCK.split(text) if "```" in text or DECLINED_PREFIX in text else [text]
    ):
        if index % 2:
            flag = PassageFlag.DECLINED if part.startswith(DECLINED_PREFIX) else PassageFlag.CODE
            passages.append(Candidate(part.rstrip() + "\n", kind, frozenset({flag})))
            continue
        if "](" in part:
            part = _FILE_LINK.sub(r"\1", part)
        if "#" in part or "**" in part:
            part = _HEADING.sub(_format_heading_as_lead_in, part)
        sentences = split_sentences(_DECORATION.sub("\n", "\n" + part).lstrip("\n"))
        for sentence in _join_table_rows(sentences) if "|\n" in part else sentences:
            # Remove blank lines, but keep the indentation of the next line.
            text = _BLANK_LINES.sub("\n", sentence) if "\n" in sentence else sentence
            plain_text = strip_bold_markers(text)
            passage = Candidate(plain_text, kind, features={} if plain_text == text else {"bold": 1})
            passages.append(_mark_filler_passage(passage))
    return _link_dependencies(passages)


def _join_table_rows(sentences: list[str]) -> list[str]:
    """Concatenate the `sentences` that belong to the same Markdown table row."""
    joined = sentences[:1]
    for sentence in sentences[1:]:
        is_in_row = (
            joined[-1].startswith("|") and "\n" not in joined[-1] and len(joined[-1]) < MAX_SENTENCE_CHARS
        )
        if is_in_row and sentence != GAP:
            joined[-1] += sentence
        else:
            joined.append(sentence)
    return joined


def _mark_filler_passage(passage: Candidate) -> Candidate:
    """Return `passage`, with `is_standalone` cleared if it is only filler words or announces a read."""
    if prefix := lexicon.ANNOUNCEMENT_PREFIX.match(passage.text):
        action = passage.text[prefix.end() :]
        has_reason = " because " in action or " instead " in action or " so " in action
        passage.is_standalone = has_reason or (
            len(action) > _MIN_ANNOUNCED_CHANGE_CHARS and not lexicon.READ_ONLY_VERB.match(action)
        )
        passage.flags |= {PassageFlag.ANNOUNCEMENT}
        if passage.kind is not TextKind.REPLY:
            passage.text = "I'll " + re.sub(r":(?=\s*$)", ".", action)
    elif (
        len(passage.text) < _MAX_FILLER_CHARS
        and (words := lexicon.extract_words(passage.text)) <= lexicon.FILLER_WORDS
    ):
        passage.is_standalone = "yes" in words or "no" in words
    return passage


def _format_heading_as_lead_in(heading: re.Match[str]) -> str:
    text = (heading[1] or heading[2] or "").strip("*: \r")
    return text if text.endswith(("?", "？", ".", "!", "。")) else f"{text}:"


def split_user_text(text: str) -> list[Candidate]:
    """Split the user message `text` into typed and pasted passages, which concatenate to `text`."""
    return _link_dependencies(_split_typed_and_pasted_text(text))


def _split_typed_and_pasted_text(text: str) -> list[Candidate]:
    passages: list[Candidate] = []
    sentences = split_sentences(text)
    is_short_message = len(text) < _MAX_TYPED_LINE_CHARS and len(sentences) == 1
    is_fenced = False
    sentinel = Candidate(GAP, TextKind.PASTED)
    for sentence in sentences:
        previous = passages[-1] if passages else sentinel
        is_fenced = sentence != GAP and is_fenced ^ (
            sentence.startswith("```") and sentence.count("```") == 1
        )
        is_quoted = is_fenced or previous.text.endswith(("    ", "\t"))
        is_typed = (
            sentence != GAP
            and (not is_quoted or _SENTENCE.fullmatch(sentence.strip()))
            and is_prose(sentence)
        )
        if is_typed or (is_short_message and sentence != GAP):
            if previous.kind is TextKind.TYPED and _is_wrapped_line(previous.text, sentence):
                previous.text += sentence
            else:
                passages.append(Candidate(sentence, TextKind.TYPED))
        elif (
            previous.kind is TextKind.PASTED
            and GAP not in (sentence, previous.text)
            and len(previous.text + sentence) < _MAX_PASTED_PASSAGE_CHARS
        ):
            previous.text += sentence
        else:
            passages.append(Candidate(sentence, TextKind.PASTED, features={"fenced": 1} if is_fenced else {}))
    return passages


def extract_typed_sentences(text: str) -> list[str]:
    """Return the prose sentences of the user message `text`."""
    return [
        passage.text.strip()
        for passage in _split_typed_and_pasted_text(text)
        if passage.kind is TextKind.TYPED
    ]


def find_title_after_lead_in(request: list[Candidate]) -> Candidate | None:
    """Return `request[1]` if it is a Markdown title and `request[0]` has the `LEAD_IN` flag, else `None`."""
    if len(request) > 1 and PassageFlag.LEAD_IN in request[0].flags and request[1].text.startswith("# "):
        return request[1]
    return None


def _is_wrapped_line(line: str, next_line: str) -> bool:
    """Return whether one sentence continues from `line` to `next_line`."""
    if not (
        next_line[0].islower() and _MIN_WRAPPED_LINE_CHARS < len(line) < MAX_SENTENCE_CHARS - len(next_line)
    ):
        return False
    last_char = line.rstrip(" \r")[-3:].removesuffix("\n").rstrip("\r")[-1:]
    return last_char.isalpha() or last_char == ","


def _is_topic_sentence(passage: Candidate) -> bool:
    """Return whether the later sentences of a reply paragraph depend on its first one, `passage`."""
    return (
        len(passage.text) > _MIN_TOPIC_SENTENCE_CHARS
        and passage.is_standalone
        and passage.kind is TextKind.REPLY
    )


def _link_dependencies(passages: list[Candidate]) -> list[Candidate]:
    """Set the `dependencies` of `passages`: a list's lead-in, a sentence's antecedent, a claim's reason."""
    # A stack of the current list's lead-in and its open items, each with its indentation.
    parents: list[tuple[int, Candidate]] = []
    previous = line_start = Candidate("\n", TextKind.LIST_ENTRY)
    follows_lead_in = False
    for passage in passages:
        text = passage.text.rstrip()
        previous_text = previous.text
        if text in (GAP, ""):
            passage.is_standalone = False
            continue
        passage.words = lexicon.extract_words(text)
        # A timestamp or a caption in brackets is not a statement.
        passage.is_standalone &= text[0] + text[-1] != "[]"
        if follows_lead_in and previous.is_standalone and previous.kind is TextKind.REPLY:
            previous.dependencies.append(passage)
        starts_line = previous_text.rstrip(" \t").endswith("\n")
        if text.startswith("##") and "\n" not in text:
            passage.is_standalone = False
        is_lead_in = text.endswith(_COLONS) and passage is not passages[-1]
        if is_lead_in:
            # A short lead-in is only useful as a dependency of another passage.
            passage.flags |= {PassageFlag.LEAD_IN}
            passage.is_standalone &= (
                len(text) > _MIN_STANDALONE_LEAD_IN_CHARS or passage.kind is TextKind.TYPED
            )
        if starts_line and (text[0] == "|" or _LIST_ITEM.match(text)):
            is_row = text[0] == "|"
            is_body_row = is_row and previous_text[0] == "|"
            passage.flags |= {PassageFlag.ROW if is_row else PassageFlag.LIST_ITEM}
            # The first row of a table names its columns, so the others count as indented.
            indent = len(previous_text.rpartition("\n")[2]) + is_body_row
            while parents and parents[-1][0] >= indent:
                parents.pop()
            passage.dependencies += (parent for _, parent in parents[-1:])
            # A single selected option would be mistaken for the chosen one.
            is_option = _OPTION.match(text) or (
                parents and parents[-1][1].text.rstrip().endswith(QUESTION_MARKS)
            )
            if (is_option and passage.kind is TextKind.REPLY) or (is_row and not is_body_row):
                passage.is_standalone = False
            parents.append((indent, passage))
        else:
            is_code = PassageFlag.CODE in passage.flags
            is_introduced = follows_lead_in and not is_lead_in
            refers_back = lexicon.BACK_REFERENCE.match(text) and not previous.words <= lexicon.FILLER_WORDS
            if (is_introduced or is_code or refers_back) and previous.kind is not TextKind.LIST_ENTRY:
                passage.dependencies.append(previous)
            if lexicon.REASON_PREFIX.match(text) and not is_lead_in:
                previous.dependencies.append(passage)
            is_in_item = not starts_line and PassageFlag.LIST_ITEM in line_start.flags
            if is_in_item or (not starts_line and _is_topic_sentence(line_start)):
                passage.dependencies.append(line_start)
            if not (is_in_item or is_code):
                parents = [(-1, passage)]
        previous = passage
        if starts_line:
            line_start = passage
        follows_lead_in = is_lead_in
    return passages
