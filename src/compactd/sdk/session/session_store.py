"""Lists, exports and deletes durable sessions without an API client."""

import os

from compactd.history.messages import Json
from compactd.runtime.store_location import resolve_store_location
from compactd.sdk.session.snapshots import build_snapshot
from compactd.sdk.session.state_log import SessionLog
from compactd.store.errors import SessionNotFound
from compactd.store.session_tables import SessionInfo, SessionTables

_NOT_FOUND_MESSAGE = (
    "The store has no session with this id: {id!r}. Run `compactd sessions list` to see all IDs."
)


def open_session_tables(store: str | os.PathLike[str] | None) -> SessionTables:
    """Open `store`, which defaults to `COMPACTD_STORE` and then to the file in the home directory."""
    if store is None:
        store = os.environ.get("COMPACTD_STORE", "").strip() or None
    return SessionTables(resolve_store_location(store))


class SessionStore:
    """Blocking access to the durable sessions in a store.

    Args:
        store: A `postgresql://` URL, a `sqlite:///` URL or a file path. Defaults to `COMPACTD_STORE`, then
            to `compactd.db` in compactd's home directory.

    Raises:
        StoreError: If the store cannot be opened.
    """

    def __init__(self, store: str | os.PathLike[str] | None = None) -> None:
        self._tables = open_session_tables(store)

    def export(self, id: str, *, originals: bool = False) -> Json:
        """Export a session as a snapshot.

        Args:
            id: The session ID.
            originals: Whether to export the original messages instead of the summary that replaces them.

        Returns:
            A JSON-serializable dict for `Session.restore`.

        Raises:
            SessionNotFound: If no session has this `id`.
            StoreError: If `id` is invalid or the store cannot be read.
        """
        log = SessionLog(self._tables.open_log(id), id)
        if not log.state.head.key:
            raise SessionNotFound(_NOT_FOUND_MESSAGE.format(id=id))
        state = log.build_uncompacted_state() if originals else log.state
        return build_snapshot(state, log.state.stored_options)

    def delete(self, id: str) -> None:
        """Delete a session with all its messages and summaries.

        Args:
            id: The session ID.

        Raises:
            SessionNotFound: If no session has this `id`.
            StoreError: If `id` is invalid or the store cannot be written.
        """
        if not self._tables.delete_session(id):
            raise SessionNotFound(_NOT_FOUND_MESSAGE.format(id=id))

    def list(self) -> list[SessionInfo]:
        """List the stored sessions.

        Returns:
            Each session's ID, turn and message counts and timestamps, most recently updated first.

        Raises:
            StoreError: If the store cannot be read.
        """
        return self._tables.list_sessions()
