"""Classifies field names and values as secret or not, and defines the shared regex fragments."""

import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Literal

REDACTED = "[credential hidden]"
# The number of characters that a rule examines around its literal. This bound keeps the time linear.
CONTEXT_CHARS = 200
MIN_PASSWORD_CHARS = 3
MIN_TOKEN_CHARS = 6
MIN_LIKELY_SECRET_CHARS = 7
_MIN_GENERIC_KEY_CHARS = 20
# A random string has several segments, which are either short on average or often numeric.
_MIN_RANDOM_SEGMENTS = 4
_MIN_RANDOM_NUMERIC_SEGMENTS = 3
_MIN_MEAN_WORD_CHARS = 3
# Inside a JSON string, quotes and line breaks are escaped. A tool may also have numbered each line.
QUOTE = r"""\\{0,7}+["'`]"""
LINE_NUMBER = r"(?:[ ]*+\d{1,7}(?:[\t→:|-]|\\{1,4}t|\\{1,4}u2192)|\+)?+"
LINE_BREAK = rf"(?:[ ]*+(?:\r?\n|(?:\\{{1,4}}r)?\\{{1,4}}n){LINE_NUMBER})"
# A shell word. The last group that matches is its content.
SHELL_WORD = r"""(?:(\\{0,7}+["'])((?:(?!\1).)++)\1|((?:[^\s"'`\\]|\\(?![nrt"'\\])\S)++))"""
# Whitespace between the items of an argument list.
ITEM_WHITESPACE = rf"(?:{LINE_BREAK}|[ \t]{{1,80}}+){{0,8}}+"

Span = tuple[int, int]
SpanFinder = Callable[[str], Iterable[Span]]
# A "password" can be any text, a "token" is one word, and a "maybe" is a secret only if it appears random.
SecretKind = Literal["password", "token", "maybe"]

# Patterns are compiled on first use, which keeps the import fast.
compile_regex = cache(re.compile)

# Every secret name contains one of these stems. The lookarounds exclude common false positives.
NAME_STEMS = (
    *("pass(?!e[ds]|ing)", "pw", "psk", "secret", "token(?!iz)", "key(?![bw.(])", "auth(?!or[^i]|e)"),
    *("cred", "cookie", "sig(?![a-z])", "signature=", "salt"),
)
# Words for "password" in other scripts, each with an ASCII replacement of the same length.
PASSWORD_TRANSLATIONS = {"パスワード": "__pwd", "비밀번호": "_pwd", "密码": "pw", "密碼": "pw"}
# Names are converted to snake case and classified by suffix. The first matching pattern applies.
_NAME_PATTERNS_BY_KIND: dict[SecretKind | None, str] = {
    None: r"(?:^|_)(?:is|has|use|no|ask|show|require|max|min|num|per|page|next|continuation|sync"
    r"|pagination|cancel\w*|idempotency|pad|[be]os|unk|sep|cls|mask|stop|start|end|first|last|second|render"
    r"|public|publishable|primary|foreign|cache|sort|partition|row|object|host|s_3|gpg)_(?:pass\w*|token|key)",
    "password": r"pass_?(?:words?|wd|wort|phrase|code)|(?:_|db|pg|ssh|require|store|key)pass|pwd"
    r"|(?:^|_)(?:pw|psk)|secret(?:_?key)?|masterauth",
    "token": r"(?:api|access|private|signing|encryption|master|license|account|subscription|app|client"
    r"|auth|admin|service|role|hmac|jwt|shared)_?keys?|token|(?:api|access|auth)_tokens|secrets|^pass"
    r"|credentials?|authorization|cookie|^_auth",
    "maybe": r"(?:^|_)(?:keys?|auth|creds|sig|salt|(?:amz|goog)_signature"
    r"|(?:password|secret|token|api_key)_(?!\w*(?:ids?|arn|name|file|path|ur[il]|at|ref|version|type)$)\w+)",
}
# These suffixes only identify a version or encoding of a secret.
_NAME_SUFFIXES = (
    r"(?:_(?:\d+|[vb]|base|value|string|str|plain|raw|hex|data|hash|prod\w*|dev|test|staging|old|new))*$"
)
# These names mean a password in a connection string, and the working directory elsewhere.
_DIRECTORY_NAMES = ("pwd", "oldpwd")
_SEGMENT = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+"
_PLACEHOLDER = r"""(?xi) \W{0,3} | x+ | \*+ | [\w-]{0,12}(?:\*{3,}|\.{3}|…|x{6,})[\w-]{0,4} | \#[\da-f]{6}
    | (?-i: \$(?:[A-Z_][A-Z\d_]*|[a-z_]+\d?|[a-z]+(?:[A-Z][a-z]{2,})+|\d|env:\w+) )  # variables
    | (?:[\w-]*[ :])? (?: [$#]?\{[\w\s{$.(-].*\} | \$\(.*\) ) | %\w+% | (?:%(?:\(\w+\))?[srv]:?)+  # templates
    | <[\w\s%/|-].*> | \[[a-z_ :\d]+\] | (?:your|insert|enter)[_ -].* | .*[_ -]here | redacted | masked
    | (?:~|\.\.?|/(?:etc|run|var|home|usr|opt|tmp|mnt|app|root|srv|path|Users))/[\w./-]*  # where it is kept
    | [\w./-]+\.(?:pem|key|json|txt|crt) | (?:https?|op|vault)://.* | arn:aws.* | os\.environ/\w+
    | env[:(]\w+\)?"""
_KEYWORDS = """
    true false null nil none undefined empty unset set yes no on off str string int integer number bool
    boolean bytes text any object dict list array char varchar optional required await new lambda function
    async self return include omit same-origin inherit write read invalid missing expired failed error ok
    changed unchanged updated incorrect enabled disabled default denied unknown provided value bearer basic
    token x-oauth-basic
"""
_FUNCTION_WORDS = """
    a an the and or not is are was be been to of for in if it its this that with from by as at your you must
    should can cannot will has have when use used see please again
"""
_PROSE_WORDS = frozenset(_FUNCTION_WORDS.split())
_NON_SECRET_VALUES = _PROSE_WORDS.union(_KEYWORDS.split())
_ABSOLUTE_PATH = r"/|[A-Z]:[\\/]"
_MIXED_CASE_ALPHANUMERIC = r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z])[^\W_]+$"
_TOKEN = r"[\w+/%!@#$^&*-]{8,}+=*"
_LABEL = r"[A-Z]+(?:_[A-Z]+)+|[A-Z][a-z]+:?|[a-z]+_token"
_LETTERS_AND_DIGITS = rf"(?=.*\d)(?=.*[A-Za-z])[^\s(\[=:]{{{MIN_LIKELY_SECRET_CHARS},}}=*"


@lru_cache(4096)
def classify_secret_name(name: str) -> SecretKind | None:
    """Return the kind of secret that `name` indicates, or `None`."""
    snake_case_name = "_".join(compile_regex(rf"^(?=_auth$)|{_SEGMENT}").findall(name)).lower()
    return next(
        (
            kind
            for kind, pattern in _NAME_PATTERNS_BY_KIND.items()
            if compile_regex(f"(?:{pattern}){_NAME_SUFFIXES}").search(snake_case_name)
        ),
        None,
    )


def is_secret_name(name: str) -> bool:
    """Return whether a field called `name` contains a secret regardless of the format of its value."""
    return (
        classify_secret_name(name[-CONTEXT_CHARS:]) in ("password", "token")
        and name.lower() not in _DIRECTORY_NAMES
    )


def is_secret_field(name: str, value: str) -> bool:
    """Return whether `value` is a secret in a field called `name`. A reference such as `$TOKEN` is not."""
    if name.lower() in _DIRECTORY_NAMES:
        return not (compile_regex(_ABSOLUTE_PATH).match(value) or is_placeholder(value))
    if classify_secret_name(name[-CONTEXT_CHARS:]) != "maybe":
        return is_secret_name(name) and not is_placeholder(value)
    # A `key` is often the ID of a row or an object.
    is_id = name.lower() in ("key", "keys") and (len(value) < _MIN_GENERIC_KEY_CHARS or "-" in value)
    is_mixed = compile_regex(_MIXED_CASE_ALPHANUMERIC).match(value[:CONTEXT_CHARS])
    is_word = compile_regex(_TOKEN).fullmatch(value) and not is_placeholder(value)
    return bool(is_word and not is_id and (is_mixed or is_random_string(value)))


def is_placeholder(value: str) -> bool:
    """Return whether `value` is a reference, template or keyword instead of a literal secret."""
    return len(value) < CONTEXT_CHARS and (
        value.lower() in _NON_SECRET_VALUES or bool(compile_regex(_PLACEHOLDER).fullmatch(value))
    )


def is_prose(text: str) -> bool:
    """Return whether `text` contains a common English function word, such as "the"."""
    return any(word.strip(".,:()") in _PROSE_WORDS for word in text.lower().split())


def is_secret_label(value: str) -> bool:
    """Return whether `value` is itself the name of a secret, such as `API_KEY`."""
    return bool(compile_regex(_LABEL).fullmatch(value) and classify_secret_name(value))


def is_likely_secret(value: str) -> bool:
    """Return whether the format of `value` indicates a secret, for use if its context is inconclusive."""
    is_alphanumeric = compile_regex(_LETTERS_AND_DIGITS).fullmatch(value[:CONTEXT_CHARS])
    return bool(is_alphanumeric) and (is_random_string(value) or not compile_regex(r"[_./-]").search(value))


def is_random_string(value: str) -> bool:
    """Return whether `value` is probably random, based on its letter case and digit transitions."""
    segments = compile_regex(_SEGMENT).findall(value[:CONTEXT_CHARS])
    numeric_count = sum(map(str.isdigit, segments))
    return len(segments) >= _MIN_RANDOM_SEGMENTS and (
        numeric_count >= _MIN_RANDOM_NUMERIC_SEGMENTS
        or len("".join(segments)) < _MIN_MEAN_WORD_CHARS * len(segments)
    )
