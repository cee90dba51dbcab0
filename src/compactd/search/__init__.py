"""Full-text search over the original messages of a conversation, with results formatted for a model."""

from compactd.search.index import SearchIndex
from compactd.search.passages import DEFAULT_BUDGET, Passage, find_passages
from compactd.search.quoting import extract_quoted_texts, format_quotation
from compactd.search.related_passages import find_related_passages, has_search_terms
from compactd.search.tool import RECALL_TOOL, run_recall_tool

__all__ = [
    "DEFAULT_BUDGET",
    "RECALL_TOOL",
    "Passage",
    "SearchIndex",
    "extract_quoted_texts",
    "find_passages",
    "find_related_passages",
    "format_quotation",
    "has_search_terms",
    "run_recall_tool",
]
