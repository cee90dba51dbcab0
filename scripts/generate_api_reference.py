"""Generate docs/reference/api.md from the signatures and docstrings of the public API.

The source is parsed instead of imported, because the integrations import frameworks that may be missing.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import compactd
from scripts.reference_page import REPOSITORY_ROOT, ReferencePage, format_table

_INTRODUCTION = """\
# API reference

This page lists the public Python API. Names that it omits are internal. For examples, see the guides to
[the library](../guides/library.md), [`compact()`](../guides/compact.md), [recall](../guides/recall.md) and
[agent frameworks](../guides/frameworks.md).

`wrap`, `Session` and `AsyncSession` require the `sdk` extra, and each integration requires its framework.
In signatures, `Json` is `dict[str, Any]`, and `Content` is a string, one block or an iterable of blocks.
Of a `Conversation`, only `kind` and `body` are public."""

_SOURCE_DIRECTORY = REPOSITORY_ROOT / "src"
_MAX_SIGNATURE_WIDTH = 100
_FORMATS_NAMES = ["read_conversation", "conversation_from", "Conversation", "UnreadableFile"]
_CONSTANT_DESCRIPTIONS = {
    "RECALL_TOOL": "The [recall tool](../guides/recall.md#the-tool) as a Messages API tool definition."
}
_TABLE_HEADERS = {
    "Args": ["Argument", "Description"],
    "Attributes": ["Attribute", "Description"],
    "Raises": ["Exception", "Condition"],
}
_SECTION_PATTERN = re.compile(r"^(Args|Attributes|Raises|Returns|Yields):\n((?: .*\n?)+)", re.MULTILINE)

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Definition(NamedTuple):
    """A statement, and the module in which the names that it uses are resolved."""

    module: str
    node: ast.stmt


def _render_blocks() -> Iterator[str]:
    names_by_module = _collect_public_names()
    yield _INTRODUCTION
    index_rows = [
        [f"`{module}`", ", ".join(f"[`{name}`](#{name.lower()})" for name in names)]
        for module, names in names_by_module.items()
    ]
    yield format_table(["Module", "Names"], index_rows)
    for module, names in names_by_module.items():
        yield f"## {module}"
        for name in names:
            yield f"### {name}"
            yield from _render_definition(name, _resolve_name(module, name))


def _collect_public_names() -> dict[str, list[str]]:
    """Return the documented names of each public module."""
    names_by_module = {
        "compactd": sorted(compactd.__all__, key=_get_sort_key),
        "compactd.formats": _FORMATS_NAMES,
        "compactd.gateway": ["create_app"],
    }
    for path in sorted((_SOURCE_DIRECTORY / "compactd" / "integrations").glob("*.py")):
        if path.stem not in ("__init__", "adapter"):
            module = f"compactd.integrations.{path.stem}"
            classes = [node for node in _parse_module(module) if isinstance(node, ast.ClassDef)]
            names_by_module[module] = [node.name for node in classes if not node.name.startswith("_")]
    return names_by_module


def _get_sort_key(name: str) -> tuple[bool, bool, bool, str]:
    """Order the exports of `compactd` as functions, classes, constants and exceptions.

    An async class follows its sync equivalent.
    """
    value = getattr(compactd, name)
    is_exception = isinstance(value, type) and issubclass(value, Exception)
    return is_exception, name.isupper(), not name.islower(), re.sub("^Async(.*)", r"\1Async", name)


@cache
def _parse_module(module: str) -> list[ast.stmt]:
    """Return the top-level statements of `module`, including those under `if TYPE_CHECKING`."""
    path = _SOURCE_DIRECTORY.joinpath(*module.split("."))
    path = path / "__init__.py" if (path / "__init__.py").exists() else path.with_suffix(".py")
    statements = ast.parse(path.read_text(encoding="utf-8")).body
    return [child for node in statements for child in (node.body if isinstance(node, ast.If) else [node])]


def _find_definition(module: str, name: str) -> Definition | None:
    """Return the definition of `name` in `module`, following imports. Return None if it is external."""
    for node in _parse_module(module):
        match node:
            case ast.ImportFrom(module=str(source_module)) if source_module.startswith("compactd"):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return _find_definition(source_module, alias.name)
            case (
                ast.ClassDef(name=defined_name)
                | ast.FunctionDef(name=defined_name)
                | ast.Assign(targets=[ast.Name(id=defined_name)])
                | ast.AnnAssign(target=ast.Name(id=defined_name))
            ) if defined_name == name:
                return Definition(module, node)
    return None


def _resolve_name(module: str, name: str) -> Definition:
    if (definition := _find_definition(module, name)) is None:
        raise LookupError(f"Module {module!r} does not define {name!r}.")
    return definition


def _render_definition(name: str, definition: Definition) -> Iterator[str]:
    module, node = definition
    if isinstance(node, ast.ClassDef):
        yield from _render_class(module, node)
    elif isinstance(node, Function):
        yield _format_signature(name, module, node)
        yield from _render_docstring(node)
    else:
        yield _CONSTANT_DESCRIPTIONS[name]


def _render_class(module: str, node: ast.ClassDef) -> Iterator[str]:
    methods = _collect_methods(module, node)
    constructor = methods.pop("__init__", None)
    is_exception = any(re.search("Error|Exception", ast.unparse(base)) for base in node.bases)
    if is_exception:
        yield f"```py\nclass {node.name}({', '.join(map(ast.unparse, node.bases))})\n```"
        # Callers catch exceptions and never construct them, so the arguments are omitted.
        yield _SECTION_PATTERN.sub("", _get_docstring(node)).strip()
        return
    if constructor:
        yield _format_signature(node.name, *constructor)
    yield from _render_docstring(node)
    if constructor and ast.get_docstring(constructor[1]):
        yield from _render_docstring(constructor[1])
    for name, (method_module, method) in methods.items():
        is_public = name == "__call__" or not name.startswith("_")
        is_property = "property" in map(ast.unparse, method.decorator_list)
        # A class without a constructor is a result type, whose methods only compactd calls.
        if is_public and (constructor or is_property):
            yield f"#### `{node.name}.{name}`"
            yield _format_signature(name, method_module, method)
            yield from _render_docstring(method)


def _collect_methods(module: str, node: ast.ClassDef) -> dict[str, tuple[str, Function]]:
    """Return the methods of `node` and of its compactd base classes, each with its module, by name."""
    methods = {child.name: (module, child) for child in node.body if isinstance(child, Function)}
    for base in node.bases:
        definition = _find_definition(module, ast.unparse(base))
        if definition and isinstance(definition.node, ast.ClassDef):
            for name, method in _collect_methods(definition.module, definition.node).items():
                methods.setdefault(name, method)
    return methods


def _format_signature(name: str, module: str, function: Function) -> str:
    """Return a code block with the signature of `function`, displayed as `name`."""
    decorators = [f"@{ast.unparse(decorator)}" for decorator in function.decorator_list]
    keyword = "async def" if isinstance(function, ast.AsyncFunctionDef) else "def"
    prefix, suffix = f"{keyword} {name}(", ")"
    if function.name == "__init__":
        prefix = f"class {name}("
    elif function.returns:
        suffix = f") -> {ast.unparse(function.returns)}"
    parameters = list(_format_parameters(module, function.args))
    lines = [f"{prefix}{', '.join(parameters)}{suffix}"]
    if len(lines[0]) > _MAX_SIGNATURE_WIDTH:
        lines = [prefix, *(f"    {parameter}," for parameter in parameters), suffix]
    return "\n".join(["```py", *decorators, *lines, "```"])


def _format_parameters(module: str, arguments: ast.arguments) -> Iterator[str]:
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    for parameter, default in zip(positional, defaults, strict=True):
        if parameter.arg not in ("self", "cls"):
            yield _format_parameter(module, parameter, default)
    if arguments.vararg or arguments.kwonlyargs:
        yield f"*{ast.unparse(arguments.vararg) if arguments.vararg else ''}"
    for parameter, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        yield _format_parameter(module, parameter, default)
    if arguments.kwarg:
        yield f"**{ast.unparse(arguments.kwarg)}"


def _format_parameter(module: str, parameter: ast.arg, default: ast.expr | None) -> str:
    """Format `parameter`. If `default` names an internal constant, show the constant's value."""
    if isinstance(default, ast.Name):
        default = _resolve_name(module, default.id).node.value
    text = ast.unparse(parameter) if default is None else f"{ast.unparse(parameter)} = {ast.unparse(default)}"
    return text.replace("'", '"')


def _get_docstring(node: ast.ClassDef | Function) -> str:
    if not (docstring := ast.get_docstring(node)):
        raise ValueError(f"Public name {node.name!r} has no docstring.")
    return docstring


def _render_docstring(node: ast.ClassDef | Function) -> Iterator[str]:
    """Yield the Markdown blocks of a Google-style docstring."""
    docstring = _get_docstring(node)
    yield _SECTION_PATTERN.sub("", docstring).strip()
    for title, indented_body in _SECTION_PATTERN.findall(docstring):
        body = textwrap.dedent(indented_body).strip()
        if title in _TABLE_HEADERS:
            entries = [entry.split(": ", 1) for entry in re.sub(r"\n +", " ", body).splitlines()]
            yield format_table(_TABLE_HEADERS[title], [[f"`{name}`", text] for name, text in entries])
        else:
            yield f"**{title}:** {body}"


PAGE = ReferencePage("api", _render_blocks)

if __name__ == "__main__":
    PAGE.write()
