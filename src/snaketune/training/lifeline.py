"""A connection from each node's launcher to the stage, by which either learns that the other is gone.

The ranks cannot tell: a collective waits for a lost peer until its timeout, and srun for a lost node until SLURM gives
it up. A process that dies closes its connection, and keep-alive probes find a machine that has fallen silent.
"""

import os
import secrets
import select
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from typing import Any

from snaketune.system import process_tree

VARIABLE = "SNAKETUNE_LIFELINE"
DONE = b"."
KEEP_ALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 6}
"""Silence for 40 seconds is a loss."""


class Nodes(ExitStack):
    """The stage's end. A connection counts once it has sent the password, so a port scan cannot end a job."""

    def __init__(self) -> None:
        super().__init__()
        self.listener, self.password = self.enter_context(socket.create_server(("", 0))), secrets.token_hex(8)
        self.heard: dict[socket.socket, bytes] = {}

    def __exit__(self, *error: Any) -> None:
        for connection in self.heard:
            with suppress(OSError):
                connection.send(DONE)
        super().__exit__(*error)

    @property
    def variables(self) -> dict[str, str]:
        """What a node's launcher needs in its environment."""
        return {VARIABLE: f"{socket.gethostname()} {self.listener.getsockname()[1]} {self.password}"}

    def one_is_lost(self, seconds: float) -> bool:
        """Wait for so long at most, and return whether a node has gone without finishing."""
        for ready in select.select([self.listener, *self.heard], [], [], seconds)[0]:
            if ready is self.listener:
                self.heard[self.enter_context(_kept_alive(self.listener.accept()[0]))] = b""
            elif more := _receive(ready):
                self.heard[ready] = (self.heard[ready] + more)[:64]
            else:
                ready.close()
                if self.heard.pop(ready) == self.password.encode():
                    return True
        return False


def join() -> socket.socket:
    """Connect this node to the stage. Send `DONE` on the connection after a success.

    Once the stage is gone, all that this process runs is ended. If it went without a word, the job is cancelled too.
    """
    host, port, password = os.environ[VARIABLE].split()
    connection = _kept_alive(socket.create_connection((host, int(port))))
    connection.sendall(password.encode())

    def watch() -> None:
        try:
            is_lost = not _receive(connection)
            process_tree.kill_descendants(os.getpid())
            if is_lost:  # with its node, on which the job's script ran
                subprocess.run(["scancel", os.environ["SLURM_JOB_ID"]], check=False)
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    return connection


def _kept_alive(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in KEEP_ALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def _receive(connection: socket.socket) -> bytes:
    with suppress(OSError):
        return connection.recv(64)
    return b""
