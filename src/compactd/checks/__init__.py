"""Validation and repair of saved conversations."""
