"""Builds the passages that the record can contain."""
