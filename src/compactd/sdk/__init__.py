"""In-process compaction for applications that use the Anthropic SDK."""
