"""Extracts facts from messages, tool calls and an earlier record."""
