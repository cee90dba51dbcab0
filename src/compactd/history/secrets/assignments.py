"""Finds secrets by the name that precedes them in configuration, code, commands and sentences."""

import re
from collections.abc import Iterator
from string import ascii_letters, digits
from typing import NamedTuple

from compactd.history.secrets.classification import (
    CONTEXT_CHARS,
    ITEM_WHITESPACE,
    LINE_BREAK,
    MIN_LIKELY_SECRET_CHARS,
    MIN_PASSWORD_CHARS,
    MIN_TOKEN_CHARS,
    NAME_STEMS,
    QUOTE,
    SHELL_WORD,
    Span,
    classify_secret_name,
    compile_regex,
    is_likely_secret,
    is_prose,
    is_random_string,
    is_secret_field,
    is_secret_label,
)
from compactd.history.secrets.multiline import (
    find_block_scalar,
    find_concatenation_end,
    find_heredoc,
    find_multiline_string,
    find_plain_scalar_end,
)

# The end of a name and the separator before its value. The last matched empty group identifies the syntax.
_SEPARATOR = rf"""(?x) (?P<name>[\w-]{{0,40}}+) (?:
    # name: PASSWORD, value: x
      (?:{QUOTE})? (?:,|</\w+>)? (?:{LINE_BREAK}|[ \t{{]){{0,40}}+
        (?: (?:{QUOTE})? (?:Parameter)? (?:[vV]alue|default) (?:{QUOTE})? [ ]*+[:=][ ]*+ (?P<pair>)
          | <(?:value|string)> (?P<pair_element>) )
    # put-parameter --name /db/password --value x
    | (?:{QUOTE})? (?:[ ]++[\w./=-]++){{0,6}}? [ ]++--(?:string-)?value[ =] (?P<value_option>)
    # PASSWORD=$(cat <<EOF, or: --password-stdin <<< x
    | (?:\.txt)? (?:{QUOTE})? [ ]?[:=]?[ ]? (?:(?:{QUOTE})?\$\(cat[ ]?)? (?=<<) (?P<heredoc>)
    # <password>x
    | (?:{QUOTE})? (?:[ ][\w:]+="[^"<>]*"){{0,3}} > (?:<!\[CDATA\[)? (?P<element>)
    # password: str = "x"
    | (?: :[ ]?[&\w.\[\]| ]{{3,30}}? | [ ]string | \[\d*\] ) [ ]=[ ] (?=\w?{QUOTE}) (?P<typed>)
    # password = x
    | (?:{QUOTE})? (?:\]|\*\*)? [ \t]{{0,40}}+ (?: :=|=>|\?=|:-(?=\S)|[:：](?!:)|=(?!=) ) (?:\*\*(?=[ ]))?
        [ \t]*+ (?:!!\w+[ ]|&\w+[ ](?=\S))? (?P<assigned>)
    # getenv("PASSWORD", "x")
    | (?:{QUOTE})? (?: , | [\])]?[ ](?:\|\||\?\?) | [\])][ ]or ) {ITEM_WHITESPACE} (?={QUOTE}) (?P<argument>)
    # A row of names and values: password,x
    | [,|] (?=[\w+/=-]++(?:[\r\n,|]|\\+[nr]|$)) (?P<cell>)
    # A YAML list of arguments
    | (?:(?:{QUOTE})?{LINE_BREAK}[ ]*+-|,)[ ] (?P<list_item>)
    # --password x, or: the password is x
    | (?:{QUOTE})? (?: [ ](?:(?i:for)[ ]\S{{1,60}}?|\(\w+\))(?::|[ ]=|[ ]is) | [ ]++\|
        | [ ](?:is|was|to)(?:[ ]now|[ ]set[ ]to)?:? )? [ \t]++ (?P<spaced>)
)"""
_SCHEME = r"(?:(?i:bearer|basic|token|apikey|api-key|bot|negotiate|ntlm)[ ])?+"
# A string ends at a quote with the same escaping as its opening quote, or at the line end if truncated.
_STRING = rf"""(?x) (?: {LINE_BREAK}[ ]++(?={QUOTE}[^\s"']++{QUOTE}(?!:)) | [bfruN@] | Secret\w*\(
    | (?P<parenthesis>\(){ITEM_WHITESPACE}(?!{QUOTE}[^\s"']*+{QUOTE},) )?
    (?P<quote>\\{{0,7}}+["'`]) {_SCHEME}
    (?P<value>(?: ''(?=\w) | (?!(?P=quote)) (?:(?:\\\\)++(?=(?P=quote))|\\++["']?|.) )*+)
    (?P<closed>(?P=quote))?"""
_ELEMENT = r"\s*+([^<\n]{1,4000}?)\s{0,40}(?:\]\]>)?</"
_COOKIES = rf"""(?:{QUOTE})?((?:(?:; ?)?[\w.-]++=[^\s;"'\\]++)+)"""
_NEXT_LINE = rf"{LINE_BREAK}[ ]*+([^\s\\]++)(?<!:)(?=[\r\n\\]|$)"
_LIST = rf"""(?:{LINE_BREAK}[ ]*+- [^\s\\]++(?<!:))++|\[(?:\s*+{QUOTE}[^\s"'\\]++{QUOTE},?)++"""
# The valid prefixes of a name that starts its line: a file name, line number, bullet or dotted key path.
_LINE_START = r"""(?x) (?:^|:[ ]?\\*") [ ]*+ (?:\d+[\t→:|-])? (?:[\w./-]++:(?:\d+:)?(?![^\s]*=))? [\s>#*+-]*+
    (?:(?:export|ENV|ARG|set)[ ])? (?:(?!self\.|this\.)[\w.-]+\.)? $"""
_EXPRESSION = (
    r"""\$[{(]|\{\{|<%|![A-Za-z]+$|![01]\b|\(\)=>|\d+\.\d+$|[(\[{]+(?:$|["'.]|[a-z_]+\b(?![!@#$%^&*]))"""
)
_CALL_SUFFIX = r"""[(\[<](?:$|\\*["']|(?!\S*(?:[!@#^~]|[)\]][?%*+=&$]*\w))\S*[)\]> ])"""
_CODE_PREFIX = (
    r"""(?:\b(?:self|this|cls)\.|\b(?:const|let|var|val|final|String|param|type) |\(|, |\[\\*["'])$"""
)
# The text before NAME in a command of the form `tool config set NAME VALUE`.
_SETTER = r"""(?x) (?:
    \b(?:config(?:ure)?|secrets?|env|var(?:iable)?s?|settings?|kv|cli|\w+ctl)[ :](?:set|put|add)
    | \b(?:git|composer)[ ]config | \bsetenv | \bset[ ]-[a-zA-Z]+ | \b(?:CONFIG[ ])?SET | \bmysqladmin\b.*
    | \bwifi[ ]connect\b.* ) (?:[ ]+--?[\w=-]+)* [ ]+ \\*["']? (?:[\w./:@-]*[./:])? $"""
_SETTER_CALL = r"(?i)(?:env|environ\.get|define|set\w*|put\w*|header|fetch|property|variable|fill)$"
_COMMAND = (
    r"(?:sudo|(?:ba)?sh|np[mx]|yarn|pnpm|node|python3?|pytest|uv|make|go|cargo|docker|psql|mysql|curl)\b"
)
_PASSPHRASE_WORDS = rf"(?: (?!{_COMMAND})[\w!@#$%^*?+][^\s=:/(]*+)+"
_MAX_PSQL_RECORD_CHARS = 10 * CONTEXT_CHARS
_ESCAPED_TAB_OR_ARROW = r"\\+(?:t|u2192)"
_DECLARATION = r"(?:\bENV|\blogin \S+|\bsetx?|#define) +$"
_OPENING_TAG_PREFIX = r"""<(?:\w+:)?$|name=\\*"[\w.]*$"""
_HERE_STRING = rf"<<<[ ]?{SHELL_WORD}"
_LIST_ITEM = r"""(?:["']|- (?!["']))([^\s"'\\,\]]++)"""
_MULTILINE_START = r"""[bfruR@]?[\\"'`]|[|>]"""
_CALL_PREFIX = rf"([\w.]*)\((?:[^()\[{{]*,)?{ITEM_WHITESPACE}{QUOTE}[\w.#:/-]*$"
_SQL_USER_STATEMENT = r"(?i)\b(?:create|alter) (?:user|role) "
_COMMENT_OR_LINE_END = r"\r|\n| #|\\+[nr]"
_SENTENCE_CONTINUATION = r"(?!, \w+:)[.,]? [^#/]"
_VARIABLE = r"[&*!@]?[A-Za-z_]\w*+(?:(?:\??\.|::|->)[A-Za-z_]\w*+)*+[!?]?"
_MINIFIED_IDENTIFIER = r"[A-Za-z_.]+[,;(){}]"
_MEMBER_OR_TYPE_NAME = r"\.|::|->|[a-z](?:Str|String|Bytes|Token|Credentials?|Type)$"
_EXPRESSION_CONTINUATION = r"[,)]|;(?!\w)|\s+[}=|?+]| (?:or|if|as) "


def find_name_offsets(lowercase_text: str) -> list[int]:
    """Return the sorted offsets of all `NAME_STEMS` matches in `lowercase_text`."""
    return sorted(
        match.start()
        for stem in NAME_STEMS
        if stem[:2] in lowercase_text
        for match in compile_regex(stem).finditer(lowercase_text)
    )


def find_named_secret_spans(text: str, name_offsets: list[int]) -> Iterator[Span]:
    """Yield the spans of the values in `text` that follow a secret name at one of `name_offsets`."""
    scanned_end = 0
    for offset in name_offsets:
        if offset < scanned_end or not (separator := compile_regex(_SEPARATOR).match(text, offset)):
            continue
        scanned_end = separator.end("name")
        context = text[max(0, scanned_end - CONTEXT_CHARS) : scanned_end].rpartition("\n")[2]
        line = compile_regex(_ESCAPED_TAB_OR_ARROW).sub("\t", context.rpartition("\\n")[2])
        prefix = line.rstrip(f"{ascii_letters}{digits}_-")
        name = line[len(prefix) :]
        if separator.lastgroup == "heredoc":
            name = name.removesuffix("-stdin")
        if classify_secret_name(name):
            is_in_string = len(context) == CONTEXT_CHARS or bool(
                compile_regex(r"""["'`]|\\n""").search(context)
            )
            for span in _NameOccurrence(text, prefix, name, separator, is_in_string).find_value_spans():
                scanned_end = span[1]
                yield span


class _NameOccurrence(NamedTuple):
    """One occurrence of a secret name. `prefix` is the text before `name` on its line."""

    text: str
    prefix: str
    name: str
    separator: re.Match[str]
    is_in_string: bool

    @property
    def is_option(self) -> bool:
        if self.separator.lastgroup == "list_item":
            return self.name.startswith("--") and ("," not in self.separator[0] or "[" in self.prefix)
        is_implied = self.separator.lastgroup in ("value_option", "heredoc")
        return is_implied or (self.name.startswith("-") and ":" not in self.separator[0])

    @property
    def is_password(self) -> bool:
        return classify_secret_name(self.name) == "password"

    @property
    def is_sentence(self) -> bool:
        """Whether the name and value are separated as in prose, and not by a recognized assignment syntax."""
        if self.separator.lastgroup != "spaced" or self.is_option:
            return self.separator.lastgroup == "cell"
        if "|" in self.separator[0]:  # psql's expanded display has one column per line.
            offset = self.separator.start()
            return self.text.rfind("-[ RECORD ", max(0, offset - _MAX_PSQL_RECORD_CHARS), offset) < 0
        is_declaration = compile_regex(_DECLARATION).search(self.prefix)
        # This prefilter is much faster than `_SETTER`.
        has_verb = compile_regex("set|SET|put|add|config|admin|wifi").search(self.prefix)
        return not (is_declaration or (has_verb and compile_regex(_SETTER).search(self.prefix)))

    @property
    def starts_line(self) -> bool:
        return self.separator.lastgroup == "pair" or bool(compile_regex(_LINE_START).search(self.prefix))

    def match_value(self, pattern: str) -> re.Match[str] | None:
        """Match `pattern` directly after the separator."""
        return compile_regex(pattern).match(self.text, self.separator.end())

    def find_value_spans(self) -> Iterator[Span]:
        """Yield the spans of the secret values that are assigned to `name`."""
        syntax = self.separator.lastgroup
        if syntax in ("element", "pair_element"):
            is_tag = syntax == "pair_element" or compile_regex(_OPENING_TAG_PREFIX).search(self.prefix)
            if is_tag and (element := self.match_value(_ELEMENT)) and self.is_secret_value(element[1]):
                yield element.span(1)
        elif not self.is_followed_by_value():
            return
        elif self.name.lower().endswith("cookie") and (cookies := self.match_value(_COOKIES)):
            yield cookies.span(1)
        elif span := self.find_multiline_value():
            if self.is_secret_value(self.text[slice(*span)]):
                yield span
        elif syntax == "heredoc":
            word = self.match_value(_HERE_STRING)
            if word and self.is_secret_value(word[word.lastindex or 0]):
                yield word.span(word.lastindex or 0)
        elif syntax == "assigned" and (items := self.match_value(_LIST)):
            for item in compile_regex(_LIST_ITEM).finditer(self.text, *items.span()):
                # A `secrets` list usually contains names, not values.
                if self.is_secret_value(item[1]) and (
                    self.name.lower().endswith("keys") or is_likely_secret(item[1])
                ):
                    yield item.span(1)
        elif string := self.match_value(_STRING):
            if self.is_secret_string(string):
                is_assignment = syntax in ("assigned", "typed") and not self.is_option
                end = string.end("value")
                yield string.start("value"), find_concatenation_end(string) if is_assignment else end
        elif syntax == "assigned" and (line := self.match_value(_NEXT_LINE)):
            if is_likely_secret(line[1]) and self.is_secret_value(line[1]):
                yield line.span(1)
        elif span := self.find_unquoted_value():
            yield span

    def is_followed_by_value(self) -> bool:
        """Return whether `separator` is followed by the value of `name`, and not by the next list item."""
        match self.separator.lastgroup:
            case "argument":
                return self.has_value_argument()
            case "list_item":
                return self.is_option
            case "cell":
                return self.starts_line
        return not self.separator[0].startswith("PASS:")

    def find_multiline_value(self) -> Span | None:
        """Return the span of the value if it uses a multiline syntax, otherwise `None`."""
        text = self.text
        offset = self.separator.end()
        if self.separator.lastgroup == "heredoc":
            return find_heredoc(text, offset)
        if not self.match_value(_MULTILINE_START) or self.is_sentence:
            return None
        quote = self.match_value(QUOTE)
        if quote and (self.prefix + self.separator[0]).count(quote[0]) % 2:
            return None
        return find_multiline_string(text, offset) or find_block_scalar(text, offset)

    def is_secret_value(self, value: str) -> bool:
        """Return whether the literal `value` is a secret, and not a reference or a label."""
        name = self.name
        if name.lower() == "key" and self.prefix.lower().endswith(("?", "&", "api ", "secret ", "access ")):
            name = "api_key" if self.prefix.endswith(" ") else "url_key"  # This `key` is not an ID.
        is_sentence = compile_regex(r"[A-Z][a-z']* " if self.is_password else r"[A-Za-z']+ ").match(value)
        if is_secret_label(value) or (
            is_sentence and (is_prose(value) or classify_secret_name(value) or not self.is_password)
        ):
            return False
        min_chars = MIN_PASSWORD_CHARS if self.is_password else MIN_TOKEN_CHARS
        return len(value) >= min_chars and is_secret_field(name, value)

    def has_value_argument(self) -> bool:
        """Return whether the literal after `name` is its value, as in `getenv("PASSWORD", "x")`."""
        if self.is_option:
            return not self.match_value(rf"{QUOTE}-")
        if "," not in self.separator[0]:
            return True
        offset = self.separator.start()
        context = self.text[max(0, offset - CONTEXT_CHARS) : offset]
        call = compile_regex(_CALL_PREFIX).search(context)
        if call and compile_regex(_SETTER_CALL).search(call[1]):
            return True
        string = self.match_value(_STRING)
        return bool(call and string and is_likely_secret(string["value"]))

    def is_secret_string(self, string: re.Match[str]) -> bool:
        value = string["value"]
        # In `input("Password: ")` the quote closes a string.
        is_closing = (self.prefix + self.separator[0]).count(string["quote"]) % 2
        if not self.is_secret_value(value) or (
            is_closing and (value[0] in " ),;+.]}:\\" or not string["closed"])
        ):
            return False
        is_sql = self.name == "PASSWORD" or compile_regex(_SQL_USER_STATEMENT).search(self.prefix)
        return bool(is_sql) or not self.is_sentence or is_likely_secret(value)

    def find_unquoted_value(self) -> Span | None:
        """Return the span of an unquoted value, or `None` if it is code or prose."""
        value_pattern = self.build_unquoted_pattern()
        offset = self.separator.end()
        if not (match := value_pattern.match(self.text, offset, offset + CONTEXT_CHARS)):
            return None
        is_sentence = self.is_sentence
        if is_sentence and not self.is_password and len(match[1]) < MIN_LIKELY_SECRET_CHARS:
            return None
        starts_line = self.starts_line
        is_unspaced = self.separator[0].endswith("=") or self.prefix.endswith("${") or self.is_option
        value = (
            match[1]
            if starts_line and is_unspaced and self.prefix[-1:] != " "
            else _strip_trailing_punctuation(match[1])
        )
        start = match.start(1)
        end = start + len(value)
        suffix = (
            compile_regex(_COMMENT_OR_LINE_END).split(self.text[end : end + CONTEXT_CHARS], 1)[0].rstrip()
        )
        if is_sentence:
            # Files such as .netrc have lines of the form `password x`.
            is_setting = starts_line and not suffix and self.is_password and self.name.islower()
            is_setting &= self.separator.lastgroup == "spaced"
            if not (is_likely_secret(value) or (is_setting and self.separator[0][:-1].isalpha())):
                return None
        elif self.is_code_expression(value, suffix, is_unspaced):
            return None
        elif (
            starts_line
            and self.is_password
            and compile_regex(_PASSPHRASE_WORDS).fullmatch(suffix)
            and not is_prose(value + suffix)
        ):
            end += len(suffix)
        elif (
            not is_unspaced
            and _is_alphabetic_word(value)
            and compile_regex(_SENTENCE_CONTINUATION).match(suffix)
        ):
            return None
        if not self.is_secret_value(self.text[start:end]) or (
            len(value) > 2 and not self.is_secret_value(value)
        ):
            return None
        full_match = value_pattern.match(self.text, offset) if match.end() == offset + CONTEXT_CHARS else None
        end = full_match.end() if full_match else end
        if starts_line and ":" in self.separator[0]:
            key_indent = len(self.prefix) - len(self.prefix.rstrip(" -"))
            end = find_plain_scalar_end(self.text, end, key_indent)
        return start, end

    def build_unquoted_pattern(self) -> re.Pattern[str]:
        """Return a pattern for an unquoted value, whose terminators depend on the enclosing syntax."""
        terminators = [r"\s|[;&,][A-Za-z_ ]{2,30}=[^=\s]|,\\*\"|</" if self.prefix.strip() else r"\s"]
        if self.is_in_string:
            terminators.append(r"""\\+[nrt]|\\*["'`](?![\w!@#$%^*])""")
        if self.prefix.endswith(("?", "&", "&amp;")):
            terminators.append("&")
        if self.prefix.endswith("${"):
            terminators.append(r"\}")
        return compile_regex(rf"{_SCHEME}((?:(?!{'|'.join(terminators)}).)++)")

    def is_code_expression(self, value: str, suffix: str, is_unspaced: bool) -> bool:
        """Return whether the unquoted `value` is an expression, a variable, a type or the next option."""
        if compile_regex(_EXPRESSION).match(value) or (
            self.is_option and compile_regex(r"--[a-z-]+|-\w").fullmatch(value)
        ):
            return True
        variable = compile_regex(_VARIABLE).match(value)
        if not variable or any(map(is_random_string, compile_regex(r"[^\W_]+").findall(variable[0]))):
            return False
        if variable_suffix := value[variable.end() :]:
            follows_punctuation = self.prefix.endswith(("{", ",", ".", "("))
            is_minified = follows_punctuation and compile_regex(_MINIFIED_IDENTIFIER).match(value)
            return bool(is_minified or compile_regex(_CALL_SUFFIX).match(variable_suffix + suffix))
        is_shell = is_unspaced and self.name.isupper() and not suffix.startswith((",", ")"))
        is_plain_word = (
            self.is_password and ":" in self.separator[0] and compile_regex(r"[a-z]{8,}").fullmatch(value)
        )
        if (
            self.is_option
            or is_shell
            or compile_regex(r"\d").search(value)
            or (is_plain_word and not classify_secret_name(value))
        ):
            return False
        # An indented `token = current` is a code statement, since configuration files do not indent.
        is_statement = self.prefix.endswith("  ") and self.separator[0].endswith("= ")
        return bool(
            value.strip("_") == self.name.strip("_")
            or compile_regex(_MEMBER_OR_TYPE_NAME).search(value)
            or compile_regex(_CODE_PREFIX).search(self.prefix)
            or compile_regex(_EXPRESSION_CONTINUATION).match(suffix)
            or (is_statement and (classify_secret_name(value) or "_" in value or not self.is_password))
        )


def _is_alphabetic_word(value: str) -> bool:
    return bool(compile_regex(r"(?:[^\W\d]|['’-])+").fullmatch(value)) and not is_random_string(value)


def _strip_trailing_punctuation(value: str) -> str:
    """Return `value` without trailing punctuation and unmatched closing brackets."""
    unmatched_brackets = "".join(
        closing for opening, closing in ("()", "[]", "{}") if value.count(closing) > value.count(opening)
    )
    return value.rstrip(",;.:" + unmatched_brackets)
