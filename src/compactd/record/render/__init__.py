"""Renders the selected passages as text."""
