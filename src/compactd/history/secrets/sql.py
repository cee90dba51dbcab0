"""Finds the values that SQL statements write to a column with a secret name."""

from collections.abc import Iterator

from compactd.history.secrets.call_arguments import parse_call_arguments
from compactd.history.secrets.classification import ITEM_WHITESPACE, Span, compile_regex, is_secret_field

_COLUMNS = r"[^\s(]{1,100} ?\(([^()]{1,2000})\)"
_COPY_ROW = r"(?:\r?\n|(?:\\++r)?\\++n)((?:[^\r\n\\]|\\++(?![nr]))++)"
_COPY_VALUE = r"(?:\t|\\++t|→)?((?:[^\t\\→]|\\++(?!t))*+)"


def find_sql_secret_spans(text: str, lowercase_text: str) -> Iterator[Span]:
    """Yield the spans of the secret values of the `INSERT` and `COPY` statements in `text`."""
    if "insert into " in lowercase_text:
        yield from _find_inserted_secrets(text, lowercase_text)
    if "from stdin;" in lowercase_text:
        yield from _find_copied_secrets(text, lowercase_text)


def _find_inserted_secrets(text: str, lowercase_text: str) -> Iterator[Span]:
    offset = 0
    while statement := compile_regex(rf"insert into {_COLUMNS}{ITEM_WHITESPACE}values").search(
        lowercase_text, offset
    ):
        columns = _split_columns(statement[1])
        offset = statement.end()
        while row := compile_regex(rf"\)?,?{ITEM_WHITESPACE}\(").match(text, offset):
            values = parse_call_arguments(text, row.end(), len(columns))
            for column, value in zip(columns, values, strict=False):
                if value["literal"] and is_secret_field(column, value["literal"]):
                    yield value.span("literal")
            offset = values[-1].end() if values else row.end()


def _find_copied_secrets(text: str, lowercase_text: str) -> Iterator[Span]:
    offset = 0
    while statement := compile_regex(rf"copy {_COLUMNS} from stdin;").search(lowercase_text, offset):
        columns = _split_columns(statement[1])
        offset = statement.end()
        while row := compile_regex(_COPY_ROW).match(text, offset):
            values = list(compile_regex(_COPY_VALUE).finditer(text, *row.span(1)))[:-1]
            if len(values) < len(columns):
                break
            # Counting from the right ignores a line number before the first value.
            for column, value in zip(columns, values[-len(columns) :], strict=True):
                if is_secret_field(column, value[1]) and not value[1].endswith("\\N"):
                    yield value.span(1)
            offset = row.end()


def _split_columns(column_list: str) -> list[str]:
    return [compile_regex(r"\\++[nr]|[\W\d]").sub("", column) for column in column_list.split(",")]
