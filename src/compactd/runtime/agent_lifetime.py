"""Keeps the port of `compactd run` bound while the agent can still send credentials to it.

A port holder process owns a copy of the listening socket, so the port stays bound whichever compactd process
is killed. The agent inherits only the write end of a pipe to that process, and so cannot accept connections.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import AbstractContextManager, suppress

_TERMINATE_TIMEOUT_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.05
# At startup, Node marks descriptors close-on-exec up to the first unused number above 15.
_MIN_INHERITED_FD = 64
# It waits for EOF, and then for the process group in the last line, if any. It is a shell script so that it
# survives a command that kills all Python or compactd processes.
_PORT_HOLDER_SCRIPT = """
while read -r line; do group_id=$line; done
while [ -n "$group_id" ] && kill -s 0 -- "-$group_id"; do sleep 1 || exit; done
"""


class PortLease(AbstractContextManager["PortLease"]):
    """The launcher's pipe to the port holder. On Windows there is no port holder, and no descriptors."""

    def __init__(self) -> None:
        self.gateway_fds: list[int] = []
        self.agent_fds: list[int] = []
        if sys.platform != "win32":
            import fcntl

            read_fd, write_fd = os.pipe()
            self.gateway_fds.append(read_fd)
            self.agent_fds.append(fcntl.fcntl(write_fd, fcntl.F_DUPFD_CLOEXEC, _MIN_INHERITED_FD))
            os.close(write_fd)

    def __exit__(self, *_exception: object) -> None:
        for fd in (*self.gateway_fds, *self.agent_fds):
            os.close(fd)

    def include_process_group(self) -> None:
        """Keep the port bound while the current process group exists, since a wrapper may close the pipe."""
        # To `kill`, the IDs 0 and 1 do not name a group.
        if sys.platform != "win32" and os.getpgrp() > 1:
            os.write(self.agent_fds[0], b"%d\n" % os.getpgrp())

    def exclude_parent_process_group(self) -> None:
        """Undo `include_process_group` if the group belongs to a parent process, which may never exit."""
        if sys.platform != "win32" and os.getpgrp() != os.getpid():
            os.write(self.agent_fds[0], b"\n")


def start_port_holder(listener: socket.socket, lease_fd: int) -> None:
    """Start a process that keeps `listener` open until the `PortLease` that `lease_fd` reads from ends."""
    subprocess.Popen(
        ["/bin/sh", "-c", _PORT_HOLDER_SCRIPT],
        stdin=lease_fd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        cwd="/",
        env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
        start_new_session=True,
    )
    os.close(lease_fd)


def terminate_process(pid: int) -> None:
    """Send SIGTERM to `pid`, and SIGKILL if it has not exited within the timeout."""
    with suppress(OSError):
        os.kill(pid, signal.SIGTERM)
        if sys.platform != "win32":
            deadline = time.monotonic() + _TERMINATE_TIMEOUT_SECONDS
            while time.monotonic() < deadline:
                time.sleep(_POLL_INTERVAL_SECONDS)
                os.kill(pid, 0)
            os.kill(pid, signal.SIGKILL)
