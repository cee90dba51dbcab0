"""Finds secrets that are passed as positional arguments of a function call."""

import re
from collections.abc import Iterator

from compactd.history.secrets.classification import (
    CONTEXT_CHARS,
    ITEM_WHITESPACE,
    MIN_PASSWORD_CHARS,
    QUOTE,
    Span,
    compile_regex,
    is_likely_secret,
    is_placeholder,
    is_prose,
    is_secret_label,
    is_secret_name,
)

# A string literal, or any other expression with at most one level of parentheses.
_ARGUMENT = rf"""(?x) {ITEM_WHITESPACE} (?:
      (?:[bruLN@]|\w{{1,20}}:[ ])? (?P<quote>{QUOTE})
        (?P<literal>(?:''(?=\w)|(?!(?P=quote))(?:\\["']|.)){{0,4000}}+) (?P=quote)
        (?:[.:]{{1,2}}\w++(?:\([^()]{{0,20}}\))?)?
    | (?:[^,()\n]|\([^()\n]{{0,100}}+\)){{1,200}}+
    ) {ITEM_WHITESPACE} (?:,{ITEM_WHITESPACE})?"""
# Callee name patterns, each with the indexes of its secret arguments.
_SECRET_INDEXES_BY_CALLEE = {
    r"(?:(?:log_?[io]n|sign_?in)(?:_?as|_?user)?|authenticate|auth"
    r"|authentication(?:token)?|credentials?|simple_bind_s"
    r"|(?:create|add|register)_?(?:super)?user|and_?password)$": slice(1, 3),
    r"(?:connect|connection|^pdo|^mysqli)$": slice(2, 3),
}
_CALLEE_SUFFIXES = """login login_as loginas logon signin sign_in authenticate auth
    authentication credential credentials bind_s user connect connection pdo mysqli password passwd pwd
    hashpw checkpw passphrase secret token key"""
# One lookbehind of fixed width rejects nearly every parenthesis without running Python code.
_CALL = rf"\((?<=(?:{'|'.join(sorted({suffix[-3:] for suffix in _CALLEE_SUFFIXES.split()}))})\()(?!\))"
_SECRET_CONSUMER_PREFIX = r"set|with|use|change|update|reset|check|verify|validate|hash|encrypt|enter|type"
_MAX_CALLEE_CHARS = 60
_MAX_ARGUMENT_COUNT = 4
_GETTER_PREFIX = "get(?!_?connection)|read|load|fetch|find|extract|parse|has_|delete|remove"
_QUOTE_IN_ARGUMENTS = r"""[^)"']*+["']"""


def find_call_secret_spans(text: str, lowercase_text: str) -> Iterator[Span]:
    """Yield the spans of the string arguments in `text` that the callee's name identifies as secrets."""
    if "(" not in text:
        return
    for call in compile_regex(_CALL).finditer(lowercase_text):
        if compile_regex(_QUOTE_IN_ARGUMENTS).match(text, call.end(), call.end() + CONTEXT_CHARS):
            context = text[max(0, call.start() - _MAX_CALLEE_CHARS) : call.start()]
            callee = compile_regex(r"\\+[nt]|\W").split(context)[-1]
            yield from _find_secret_arguments(text, callee, call.end())


def parse_call_arguments(text: str, offset: int, max_count: int) -> list[re.Match[str]]:
    """Parse up to `max_count` arguments at `offset` of `text`. Group `literal` captures string content."""
    arguments: list[re.Match[str]] = []
    while len(arguments) < max_count and (argument := compile_regex(_ARGUMENT).match(text, offset)):
        arguments.append(argument)
        offset = argument.end()
    return arguments


def _find_secret_arguments(text: str, callee: str, offset: int) -> Iterator[Span]:
    name = callee.lower()
    secret_indexes = next(
        (
            indexes
            for pattern, indexes in _SECRET_INDEXES_BY_CALLEE.items()
            if compile_regex(pattern).search(name)
        ),
        None,
    )
    has_secret_name = is_secret_name(callee) or name in ("hashpw", "checkpw")
    is_getter = compile_regex(_GETTER_PREFIX).match(name)
    if is_getter or not (secret_indexes or has_secret_name):
        return
    arguments = parse_call_arguments(text, offset, _MAX_ARGUMENT_COUNT)
    if secret_indexes and len(arguments) > 1:
        candidates = arguments[secret_indexes]
        is_certain = True
        # In `create_user(name, email, password)` the password is third, and otherwise second.
        literals = [match for match in candidates if not _is_email_address(match["literal"] or "")]
        candidates = literals[:1] + [
            match for match in literals[1:] if is_likely_secret(match["literal"] or "")
        ]
    elif has_secret_name:
        is_builder = compile_regex("pass|api").search(name) and text.endswith(f".{callee}(", 0, offset)
        is_certain = bool(compile_regex(_SECRET_CONSUMER_PREFIX).match(name) or is_builder)
        literals = [match for match in arguments if match["literal"]]
        candidates = literals[-2:] if name.startswith("change") else literals[-1:]
    else:
        candidates = arguments[:1] if name.endswith(("auth", "login")) else []
        is_certain = False
    for argument in candidates:
        value = argument["literal"] or ""
        is_text = (
            is_placeholder(value)
            or is_secret_label(value)
            or (" " in value and value[0].isupper() and is_prose(value))
        )
        if len(value) >= MIN_PASSWORD_CHARS and not is_text and (is_certain or is_likely_secret(value)):
            yield argument.span("literal")


def _is_email_address(value: str) -> bool:
    return bool(compile_regex(r"[\w.+-]++@[\w-]++\.[a-z.]+").fullmatch(value))
