"""Selects the passages that fit the budget."""
