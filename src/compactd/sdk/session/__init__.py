"""Conversation sessions with automatic compaction and optional durable storage."""
