"""Parses a previous record into `ConversationFacts`, and skips unrecognized lines."""

import re

from compactd.record import layout
from compactd.record.extract.actions import parse_action
from compactd.record.layout import Section
from compactd.record.models.facts import ConversationFacts, DialogueMessage, RequestStatus

_PATH_WITH_STATUS = re.compile(r"(.*?)(?: \((deleted|moved|reverted|edit failed|no result yet)\))?")
_UNCOMMITTED = re.compile(rf"^- {layout.UNCOMMITTED_PREFIX}(\d{{1,6}})", re.MULTILINE)
_BRANCH = re.compile(
    rf"^- (?:{layout.BRANCH_PREFIX}|Last commit: \[(?=\S+ \w+\]))(\S{{1,100}})", re.MULTILINE
)
_SECTIONS = {section.value: section for section in Section}

_MAX_ROOT_CHARS = 200
_MAX_COUNT_DIGITS = 11


def split_sections(text: str) -> dict[Section | None, list[str]]:
    """Return the lines of the record `text` by section. The key of the leading notes is `None`."""
    sections: dict[Section | None, list[str]] = {None: []}
    lines = sections[None]
    for line in text.split("\n"):
        if line in _SECTIONS:
            lines = sections.setdefault(_SECTIONS[line], [])
        else:
            lines.append(line)
    return sections


def parse_record(text: str, facts: ConversationFacts, is_trusted: bool) -> None:
    """Add the record `text`, except its pins, to `facts`. Only if `is_trusted` is any of it the user's."""
    sections = split_sections(text)
    sections.pop(Section.PINS, None)
    root = layout.ROOT_MARK
    facts.omitted_sentence_count += _parse_count(layout.OMITTED_NOTE, sections[None])
    for note in sections.pop(None):
        if note.startswith(layout.ROOT_NOTE):
            root = note.removeprefix(layout.ROOT_NOTE)[:_MAX_ROOT_CHARS]
    # The other lines of this section are derived from the other sections.
    current_state = "\n".join(sections.pop(Section.CURRENT_STATE, []))
    uncommitted_match = _UNCOMMITTED.search(current_state)
    if branches := _BRANCH.findall(current_state):
        facts.files.branch = branches[-1]
    # These actions are no longer recent, and the other sections contain their changes.
    sections.pop(Section.RECENT_ACTIONS, None)
    # Errors are parsed last, because no action in the same record supersedes them.
    for section, lines in sorted(sections.items(), key=lambda item: item[0] is Section.ERRORS):
        if section in layout.SPEAKER_LABELS:
            _parse_dialogue(
                lines, facts, is_untrusted=section is Section.UNTRUSTED_DIALOGUE or not is_trusted
            )
        else:
            items = (line[2:].replace(layout.ROOT_MARK, root) for line in lines if line.startswith("- "))
            _parse_list_section(section, [" ".join(item.split()) for item in items if item.strip()], facts)
    if plan := sections.get(Section.PLAN):
        facts.plan.user_messages_since_update = _parse_count(layout.PLAN_AGE_NOTE, plan)
        facts.plan.omitted_step_count = _parse_count(layout.OMITTED_STEPS_NOTE, plan)
    if uncommitted_match:
        facts.files.uncommitted_paths.update(list(reversed(facts.files.changes))[: int(uncommitted_match[1])])


def _parse_count(prefix: str, lines: list[str]) -> int:
    """Return the number after `prefix` in `lines`, or 0 if there is none."""
    counts = (line.removeprefix(prefix) for line in lines if line.startswith(prefix))
    return next((int(count) for count in counts if count.isdecimal() and len(count) <= _MAX_COUNT_DIGITS), 0)


def _parse_dialogue(lines: list[str], facts: ConversationFacts, is_untrusted: bool) -> None:
    quotes: list[tuple[DialogueMessage, list[str]]] = []
    for line in lines:
        if quote := layout.DIALOGUE_LINE.fullmatch(line):
            markers = (quote[2] or "").split(", ")
            message = DialogueMessage(
                is_from_user=quote[1] in ("User", "Asked", layout.STORED_PROMPT_LABEL),
                text="",
                request_status=next(
                    (status for status in RequestStatus if status in markers), RequestStatus.ANSWERED
                ),
                is_intermediate="working" in markers,
                is_carried_over=True,
                is_untrusted=is_untrusted,
                is_long="long" in markers,
                is_stored_prompt=quote[1] == layout.STORED_PROMPT_LABEL,
                answers_omitted_request="later" in markers,
            )
            quotes.append((message, [quote[3]]))
        elif quotes:
            quotes[-1][1].append(line)
    for message, message_lines in quotes:
        message.text = layout.DIALOGUE_ESCAPER.unescape_lines(": " + "\n".join(message_lines))[2:].strip()
        facts.dialogue.append(message)


def _parse_list_section(section: Section | None, items: list[str], facts: ConversationFacts) -> None:
    pairs = [item.partition(": ")[::2] for item in items]
    if section is Section.PLAN:
        facts.plan.steps = items
    elif section is Section.USER_ANSWERS:
        facts.tools.user_answers += items
    elif section is Section.TOOL_TEXT:
        facts.tools.texts |= dict.fromkeys(pairs, 0)
    elif section in (Section.ERRORS, Section.ACTIONS):
        facts.tools.actions += filter(None, (parse_action(item, section is Section.ERRORS) for item in items))
    elif section is Section.VALUES:
        for subject, entries in pairs:
            fields = filter(None, entries.split(layout.FIELD_SEPARATOR))
            facts.tools.values[subject] = {
                field if field.endswith("}") else field.partition("=")[0]: field for field in fields
            }
    else:
        for label, names in pairs:
            entry_names = list(filter(None, names.split(", ")))
            if section is Section.CHANGED_FILES and (match := _PATH_WITH_STATUS.fullmatch(label)):
                path, status = match.groups("")
                facts.files.changes[path] = status
                facts.files.definitions[path] = entry_names
            elif label == layout.OTHER_FILES_LABEL:
                facts.files.definitions |= {
                    path: [] for path in entry_names if path not in facts.files.definitions
                }
            else:
                facts.files.definitions[label] = entry_names
