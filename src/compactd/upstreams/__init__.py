"""Implements the engine's `Upstream` protocol with flows that yield HTTP requests."""
