"""One flow for each compaction mode."""
