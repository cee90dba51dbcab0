"""Upstream calls, and the limits of the models that serve them."""
