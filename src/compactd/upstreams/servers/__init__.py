"""Behavior that is specific to one upstream implementation."""
