"""Connections between processes, and waiting for them. Any process."""

import socket
import sys

if sys.platform == "win32":
    from stoker.system.pipes import MAX_FILES, Connection, Poller, Waitable, Wakeup, connected_pair
else:
    from stoker.system.sockets import (
        MAX_FILES,
        Connection,
        Poller,
        Waitable,
        Wakeup,
        connected_pair,
    )

__all__ = ["MAX_FILES", "Connection", "Poller", "Waitable", "Wakeup", "connected_pair"]


def is_socket(kind: type) -> bool:
    return issubclass(kind, socket.socket)
