"""Parses the tool calls in a script, for agent CLIs whose model calls tools from JavaScript."""

import json
import re

from compactd.history.messages import Json

_CALL = re.compile(r"\btools\.(\w{1,80})\(\s*(\w{0,80})")
_STRING_OR_KEY = re.compile(
    r"""("(?:[^"\\\n]|\\.)*+"?)|'((?:[^'\\\n]|\\.)*+)'?|`((?:[^`\\]|\\.)*+)`?|(?<=[{,])\s*+(\w++)(?=\s*:)"""
    r"|,(?=\s*[}\]])",
    re.DOTALL,
)
_MAX_CALLS = 20

_MAX_SCRIPT_CHARS = 200_000


def _convert_js_token_to_json(match: re.Match[str]) -> str:
    """Return the JavaScript string or key in `match` as a JSON string, or "" for a trailing comma."""
    if match[1] or match.lastindex is None:
        return match[1] or ""
    return json.dumps(
        re.sub(r"\\(.)", lambda escape: "\n" if escape[1] == "n" else escape[1], match[match.lastindex])
    )


def parse_script_calls(script: str) -> list[tuple[str, Json]]:
    """Return `(name, input)` for each tool call in `script` whose input resolves to a literal."""
    source = _STRING_OR_KEY.sub(_convert_js_token_to_json, script[:_MAX_SCRIPT_CHARS])
    calls = []
    for call in list(_CALL.finditer(source))[:_MAX_CALLS]:
        variable = re.search(rf"\b{call[2]}\s*=\s*", source) if call[2] else None
        try:
            value, _ = json.JSONDecoder(strict=False).raw_decode(source, (variable or call).end())
        except (ValueError, RecursionError):
            continue
        calls.append((call[1], value if isinstance(value, dict) else {"input": value}))
    return calls
