"""The HTTP gateway, which serves the Messages, Chat Completions and Responses APIs."""

from compactd.gateway.app import create_app

__all__ = ["create_app"]
