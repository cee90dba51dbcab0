"""Generates, validates and caches summaries."""
