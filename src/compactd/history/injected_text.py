"""Detects and strips the text that agent CLIs inject into user messages."""

import re

from compactd.history.tags import AGENTS_MD_HEADING, SUMMARY_TAG, find_tagged_regions

# Prefixes of untagged blocks that an agent CLI generates entirely.
_UNTAGGED_NOTICE = re.compile(
    r"\s*(?:\# AGENTS\.md instructions(?!.{0,2000}</?INSTRUCTIONS>)|Tool loaded\.\s*$|\[bd prime\] "
    r"|\w{1,30}(?::\S{1,60})? hook (?:feedback|success|blocking error|additional context|error)\b)",
    re.DOTALL,
)
_WRAPPER_TAG = re.compile(
    r"</?(?:command-name|command-args|user_query|user_message|pr_description|instructions|task)>"
)
_NOTICE_LINE = re.compile(
    r"^(?:\[Request interrupted by user[^\]\n]*\]|\[[Ii]mage[^\]\n]{0,200}\]"
    r"|Caveat: The messages below were generated .*|Base directory for this skill: .*"
    r"|\# AGENTS\.md instructions.*|<bash-input>.*</bash-input>"
    r"|(?:Full transcript available at|Read the output file to retrieve the result): \S+"
    r"|\d+ prompt tokens, \d+ completion tokens.*|Aider v\d\S*(?:\n.+){0,8}\nRepo-map: .*"
    r"|Invoke the \S+ skill and follow it exactly as presented to you"
    r"|(?:\S{1,200}\n){0,20}Add these files to the chat\? yes"
    r"|Please (?:always provide EXACTLY ONE action|format your action) in triple backticks.*"
    r"|</?response_example>|Here are some thoughts about why you want to perform the action\."
    r"|```bash\n<action>\n```|If you have completed your assignment, please consult the first message.*\n.*"
    r"|\A\# Context from my IDE setup:(?s:.*?)\n## My request.*)$",
    re.MULTILINE,
)
_SLASH_COMMAND = re.compile(
    r"<command-name>([^<\n]{0,200})</command-name>\s*(?:<command-args>\s*(</command-args>)?)?"
)


def is_format_reminder(text: str) -> bool:
    """Return whether `text` is an agent CLI's reminder of the required tool call format."""
    return text.startswith("Please always provide EXACTLY ONE action")


def is_injected_text(text: str) -> bool:
    """Return whether an agent CLI generated all of `text`, with no user text outside its tags."""
    if is_untagged_notice(text) or not all(region.is_closed for region in find_tagged_regions(text)):
        return True
    untagged = strip_tagged_regions(text)
    return bool(text.strip()) and contains_only_notices(untagged, has_tags=len(untagged) < len(text))


def is_untagged_notice(text: str) -> bool:
    """Return whether `text` has the prefix of an untagged block that an agent CLI generates."""
    return _UNTAGGED_NOTICE.match(text) is not None


def contains_only_notices(untagged: str, *, has_tags: bool = False) -> bool:
    """Return whether the `untagged` text of a block is blank or contains only agent CLI boilerplate."""
    stripped = untagged.lstrip()
    has_marker = (
        has_tags or not stripped or stripped.startswith(("[Request interrupted by user", AGENTS_MD_HEADING))
    )
    return has_marker and not strip_notices(untagged)


def format_slash_command(untagged: str) -> str:
    """Return `untagged` with its `<command-name>` elements converted to plain `/command` text."""
    return _SLASH_COMMAND.sub(r"\1 ", untagged)


def strip_tagged_regions(text: str) -> str:
    """Return `text` without the closed regions that an agent CLI wrapped in tags, except summaries."""
    segments = []
    start = 0
    for region in find_tagged_regions(text):
        if region.is_closed and region.tag != SUMMARY_TAG:
            segments.append(text[start : region.start])
            start = region.end
    return "".join([*segments, text[start:]])


def strip_notices(text: str) -> str:
    """Return `text` without agent CLI boilerplate. A slash command is retained if it has arguments."""
    if "<" in text:
        text = _SLASH_COMMAND.sub(_replace_slash_command, text)
        text = _WRAPPER_TAG.sub("", text)
    return (_NOTICE_LINE.sub("", text) if "\n" in text or _NOTICE_LINE.match(text) else text).strip()


def _replace_slash_command(command: re.Match[str]) -> str:
    """Return the name of `command` if it has arguments, otherwise the empty string."""
    has_arguments = "args>" in command[0] and not command[2]
    return f"{command[1]} " if has_arguments else ""
