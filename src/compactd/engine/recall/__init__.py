"""Recall under `--auto`."""
