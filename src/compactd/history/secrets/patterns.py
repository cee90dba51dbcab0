"""Finds secrets by their format, or by the command or URL that contains them."""

import re
from collections.abc import Iterator
from functools import cache

from compactd.history.secrets.classification import (
    CONTEXT_CHARS,
    LINE_BREAK,
    SHELL_WORD,
    Span,
    compile_regex,
    is_likely_secret,
    is_placeholder,
)
from compactd.history.secrets.multiline import find_heredoc

# Fixed-width key prefixes that end in a rare character, each with the pattern of the key body.
_KEY_FORMATS = {
    "sk-": r"(?=[\w-]{0,80}(?:[0-9A-Z]|[a-z]{20}))[\w-]{20}",  # OpenAI, Anthropic and many more
    "[sr]k_": r"(?:live|test)_\w{16}",  # Stripe
    "gh[pousr]_ github_pat_": r"[^\W_]{20}",
    "glpat- glptt- gl[rd]t-": r"[\w-]{20,}(?:\.[\w-]+)*",  # GitLab
    "A": r"[KS]IA[A-Z0-9]{16}|BSK[\w+/]{100,}=*|Iza[\w-]{30}|TATT3[\w=-]{100,}",  # AWS, Google, Atlassian
    "xox[a-z]- xapp-": r"[\w-]{12}",  # Slack
    r"SG\.": r"[\w-]{16,40}\.[\w-]{16}",  # SendGrid
    r"ya29\.": r"[\w.-]{20,}[\w-]",  # Google OAuth
    "eyJ": r"[\w-]{8,4000}+\.[\w-]{8,}+\.[\w-]*(?:\.[\w-]{16,})*",  # JSON Web Token
    r"\d{9}:A \d{10}:A": r"A[\w-]{33}",  # Telegram
    r"hf_ gsk_ npm_ r8_ do[opr]_v1_ shp(?:at|ca|pa|ss)_ lin_api_ ntn_ sbp_ lsv2_(?:pt|sk)_ xai- pplx- tvly-"
    r" dp\.pt\. AGE-SECRET-KEY-": r"[^\W_]{30}",
    r"whsec_ GOCSPX- dckr_pat_ nvapi- PMAK- glsa_ glc_ sntry[su]_ hv[sb]\.": r"(?=\S{0,40}\d)[\w+/=-]{24,}",
    "pypi-": r"AgE[\w-]{30}",
}
# Without an END line, a private key extends over all following Base64 and header lines.
_PRIVATE_KEY = rf"""(?x) -----BEGIN[A-Z\d ]{{1,30}}PRIVATE[ ]KEY[A-Z ]{{0,10}}----- (
    (?=[^-]{{0,200}}(?:[\w+/]{{20}}|Proc-Type)) (?:[^-]|-(?!----))++ (?=-----END)
    | (?: (?:{LINE_BREAK}|\s){{1,20}}+ (?:[\w+/=]{{16,}}|(?:Proc-Type|DEK-Info):[ ][\w,-]+) )+ )"""

# Option patterns, each with the commands for which the option's value is a password.
_COMMANDS_BY_OPTION = {
    r"-p(?! )": r"mysql\w*|mariadb[\w-]*|7za?|(?:un)?rar",
    r"-p ?": r"sshpass(?! .*\b(?:ssh|scp|sftp|rsync)\b)|mongo(?:sh|dump|restore|export|import)?"
    r"|(?<=[a-z] )login(?= (?!.* (?:the|and|to) ))|twine upload",
    r"-P ?": r"sqlcmd|bcp|(?:un)?zip|mosquitto_\w+|ipmitool",
    r"-k ": r"openssl",
    r"""-U ?[^\s%"']++%""": r"smbclient|rpcclient",
    r"(?:-b|--body|--value|--data|--secret-string)[ =]|--from-literal[ =][\w.-]++=": (
        r"secrets? (?:set|create|add|put)|create secret|secretsmanager|SecureString"
    ),
    r"-a ": r"(?:redis|valkey)-cli",
    r"-w ": r"ldap[a-z]+|add-\w+-password",
    r"""(?:-[uUa]|--user|--proxy-user|--auth)[ =]?\\*+["']?[^\s:"']*+:""": r"curl|https?(?= )",
}
# A pipe into a command that reads a secret from standard input.
_PIPE_TO_CONSUMER = (
    r"\| ?(?:(?:sudo )?chpasswd|sudo -s|[\w .=/-]{1,200}-stdin"
    r"|[\w -]{1,40} (?:secrets? (?:set|put|create)|--with-token))"
)
# Patterns for lowercase text, whose last group is the secret. Each key is a literal that every match
# contains, used as a fast prefilter.
_PATTERNS_BY_LITERAL = {
    "://": r"""://(?:[^\s/:@"']{0,100}+:(?!\d+[/?])([^\s/"]{1,2000}|[^\s"'@]{1,200})@(?=[\w\[$/{<])"""
    r"|(?:hooks\.slack\.com/[a-z]+|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,}))",
    "bearer ": r"bearer (?=[\w.~+/-]{0,80}\d)([\w.~+/-]{10,}=*)",
    "identified ": rf"identified (?:with \w+ )?by (?:password )?"
    rf"(?:(?=\\*[\"']){SHELL_WORD}|([^\s;]{{1,200}});)",
    "echo ": rf"echo (?:-n )?{SHELL_WORD} ?{_PIPE_TO_CONSUMER}",
    "config set ": rf"config set (?=[^\n]{{0,200}}--secret\b)"
    rf"(?:--\w++ )*+[^\s-]\S{{0,100}}+ (?:--\w++ )*+{SHELL_WORD}",
    "poetry config ": rf"poetry config (?:pypi-token\.|http-basic\.[\w-]++ )[\w.@-]++ {SHELL_WORD}",
    "net user ": rf"net user [\w.-]++ (?![/*]){SHELL_WORD}",
    "login ": r"login (?<=\w login )((?=[\w.-]{0,80}\d[a-z]+\d)[\w.-]{10,}+)(?=[\r\n\\\"']|\Z)",
    "ctl ": rf"ctl (?:add_user|change_password|authenticate_user) \S{{1,100}} {SHELL_WORD}",
    "htpasswd ": rf"htpasswd -\w*b\w* (?:[\w./@-]++ ){{1,2}}(?![>|&]){SHELL_WORD}",
    "auth": rf"""auth=?\((?=\\*["'])[^\s,]{{1,100}}, ?(?=\\*["']){SHELL_WORD}""",
    ":": r"(?m):(?:[56]\d{3}|\*):[\w*-]++:[\w*.@-]++:(\S{1,200}?)(?=\r?$|\\+[nr]|\\*\"[,}])",  # .pgpass
}
# A token instead of the user name, with no password or a fixed one.
_TOKEN_USERINFO = r"://([\w.~%+=!*-]{8,}+)(?::(?:x-oauth-basic|[xX]|api_token)?)?@"
_ACCOUNT_SCHEME = r"(?:ssh|ftp|rsync|sql|postgres|mongodb)(?:\+\w+)?$"
_MAX_SCHEME_CHARS = 20
_MAX_COMMAND_CHARS = 2 * CONTEXT_CHARS
_SECRET_OPTION = (
    r"-(?<= -)(?:[pPuUaw]|[bk][ =]"
    r"|-(?:user|proxy-user|auth|body|value|data|secret-string|from-literal)\b)"
)
_LONG_TOKEN = r"[\w-]{20,}"
_DSN_PASSWORD = r"\w:([^\s:\"']+)$"
_PIPED_HEREDOC = rf"""<<(?<!<<<)[\w '"\\-]{{1,40}}{_PIPE_TO_CONSUMER}"""
_LINE_CONTINUATION = r" \\+(?:\r?\n|n)"
_COMMAND_SEPARATOR = r"\n|\\n|&&|[|;] "


def find_known_key_spans(text: str) -> Iterator[Span]:
    """Yield the spans of the API keys, tokens and private keys in `text` that match a known format."""
    for pattern in (*_compile_format_patterns(), compile_regex(_PRIVATE_KEY)):
        for key in pattern.finditer(text):
            yield key.start(key.lastindex or 0), key.end()


@cache
def _compile_format_patterns() -> list[re.Pattern[str]]:
    """Compile `_KEY_FORMATS` into one pattern per final prefix character."""
    alternatives: dict[str, list[str]] = {}
    for prefixes, key_body in _KEY_FORMATS.items():
        for prefix in prefixes.split():
            starts_word = rf"(?:(?<![^\W_]{prefix})|(?<=\\[nrt]{prefix})|(?<=%[23]\w{prefix}))"
            alternatives.setdefault(prefix[-1], []).append(rf"(?<=({prefix})){starts_word}(?:{key_body})")
    return [
        re.compile(rf"[{last_char}](?=[\w.+/-]{{12}})(?:{'|'.join(patterns)})[\w-]*", re.ASCII)
        for last_char, patterns in alternatives.items()
    ]


def find_command_password_spans(text: str, lowercase_text: str) -> Iterator[Span]:
    """Yield the spans of the passwords in the commands, URLs and SQL statements in `text`."""
    matches = [
        match
        for literal, pattern in _PATTERNS_BY_LITERAL.items()
        if literal in lowercase_text
        for match in compile_regex(pattern).finditer(lowercase_text)
    ]
    for userinfo in compile_regex(_TOKEN_USERINFO).finditer(text):
        is_account = compile_regex(_ACCOUNT_SCHEME).search(
            lowercase_text, max(0, userinfo.start() - _MAX_SCHEME_CHARS), userinfo.start()
        )
        token = userinfo[1]
        if compile_regex(_LONG_TOKEN).fullmatch(token) or (not is_account and is_likely_secret(token)):
            matches.append(userinfo)
    for option in compile_regex(_SECRET_OPTION).finditer(text):
        if not matches or not matches[-1].start() <= option.start() < matches[-1].end():
            matches += _find_option_values(text, option.start())
    for address in compile_regex(r"@(?:tcp|unix)\(").finditer(text):  # Go writes `user:password@tcp(host)`.
        matches += compile_regex(_DSN_PASSWORD).finditer(
            text, max(0, address.start() - CONTEXT_CHARS), address.start()
        )
    for match in matches:
        start, end = match.span(match.lastindex or 0)
        if not is_placeholder(text[start:end]):
            yield start, end
    for pipe in compile_regex(_PIPED_HEREDOC).finditer(lowercase_text):
        if (body := find_heredoc(text, pipe.start())) and not is_placeholder(text[slice(*body)]):
            yield body
    if "kind: Secret" in text:
        yield from _find_kubernetes_values(text)


def _find_option_values(text: str, offset: int) -> Iterator[re.Match[str]]:
    """Yield the value of the option at `offset` if its command uses that option for a password."""
    context = compile_regex(_LINE_CONTINUATION).sub(" ", text[max(0, offset - _MAX_COMMAND_CHARS) : offset])
    command = compile_regex(_COMMAND_SEPARATOR).split(context)[-1]
    for option, commands in _COMMANDS_BY_OPTION.items():
        flag = compile_regex(option).match(text, offset, offset + CONTEXT_CHARS)
        if flag and compile_regex(rf"(?:\b|\\t|u2192)(?:{commands})\b").search(command):
            # In `-u 'user:pass word'` the quote opens before the password.
            quote = compile_regex(r"""\\*["']""").search(flag[0])
            argument = rf"((?:(?!{re.escape(quote[0])}).)++)" if quote else SHELL_WORD
            if value := compile_regex(argument).match(text, flag.end()):
                yield value


def _find_kubernetes_values(text: str) -> Iterator[Span]:
    """Yield the spans of all data values of each Kubernetes Secret in `text`, regardless of their keys."""
    section = rf"(?:data(?<!metadata)|stringData):(?={LINE_BREAK}([ ]++))((?:{LINE_BREAK}\1[^\r\n\\]++)+)"
    entry = r"""[\w.-]: ["']?([^\s"'\\|>$<{\[][^\r\n"'\\]*+)"""
    start = 0
    for document in text.split("---"):
        if compile_regex(r"kind: Secret\b").search(document):
            for data in compile_regex(section).finditer(text, start, start + len(document)):
                yield from (value.span(1) for value in compile_regex(entry).finditer(text, *data.span(2)))
        start += len(document) + len("---")
