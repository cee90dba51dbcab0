"""Derives the current state of the work from the extracted facts."""
