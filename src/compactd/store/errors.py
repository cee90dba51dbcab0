"""Store exceptions, in a separate module so that catching them imports no database library."""

from compactd.errors import CompactdError


class StoreError(CompactdError):
    """The database cannot be opened, read or written."""


class SessionConflict(CompactdError):
    """Another writer modified the session concurrently. No part of the rejected change was saved."""


class SessionNotFound(CompactdError, LookupError):
    """The store contains no session with the requested ID."""
