"""Conversation compaction for any model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compactd.errors import CompactdError as CompactdError
    from compactd.history.usage import Usage as Usage
    from compactd.runtime.compact_function import Result as Result
    from compactd.runtime.compact_function import compact as compact
    from compactd.runtime.compactor import CompactedHistory as CompactedHistory
    from compactd.runtime.compactor import Compactor as Compactor
    from compactd.runtime.recall_function import recall as recall
    from compactd.sdk.client_wrapper import wrap as wrap
    from compactd.sdk.session.async_session import AsyncSession as AsyncSession
    from compactd.sdk.session.compaction import Compaction as Compaction
    from compactd.sdk.session.errors import CompactionUnsupported as CompactionUnsupported
    from compactd.sdk.session.errors import IncompleteReply as IncompleteReply
    from compactd.sdk.session.session_store import SessionStore as SessionStore
    from compactd.sdk.session.sync_session import Session as Session
    from compactd.search import RECALL_TOOL as RECALL_TOOL
    from compactd.search import Passage as Passage
    from compactd.store.errors import SessionConflict as SessionConflict
    from compactd.store.errors import SessionNotFound as SessionNotFound
    from compactd.store.errors import StoreError as StoreError

# Each name is imported on first use, so that the CLI starts without loading the SDK or the database library.
_MODULES_BY_EXPORT = {
    "AsyncSession": "sdk.session.async_session",
    "CompactedHistory": "runtime.compactor",
    "Compactor": "runtime.compactor",
    "CompactdError": "errors",
    "Compaction": "sdk.session.compaction",
    "CompactionUnsupported": "sdk.session.errors",
    "IncompleteReply": "sdk.session.errors",
    "Passage": "search",
    "RECALL_TOOL": "search",
    "Result": "runtime.compact_function",
    "Session": "sdk.session.sync_session",
    "SessionConflict": "store.errors",
    "SessionNotFound": "store.errors",
    "SessionStore": "sdk.session.session_store",
    "StoreError": "store.errors",
    "Usage": "history.usage",
    "compact": "runtime.compact_function",
    "recall": "runtime.recall_function",
    "wrap": "sdk.client_wrapper",
}
__all__ = list(_MODULES_BY_EXPORT)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'compactd' has no attribute {name!r}")
    try:
        return getattr(import_module(f"compactd.{_MODULES_BY_EXPORT[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in ("anthropic", "httpx2"):
            raise
        raise ImportError(
            f"compactd.{name} requires the anthropic package. Install compactd with the `sdk` extra."
        ) from error
