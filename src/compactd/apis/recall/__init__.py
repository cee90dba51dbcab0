"""Inserts recall content into upstream requests, and merges recall rounds into one response."""
