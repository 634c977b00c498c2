"""Starts a stage as a fork of a process that has already imported the libraries, which takes seconds.

The engine starts a stage's command as always. That process `attach`es: it hands its streams, folder and environment to
the server, passes on its signals, and ends as the fork did. A keeper between server and fork kills the fork and all
below it if the command is killed. This module imports nothing heavy, since each command loads it first.
"""

import json
import os
import select
import signal
import socket
import struct
import sys
from contextlib import suppress
from typing import Any, NoReturn

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
STARTED = b"+"
SWITCH = "SNAKETUNE_FORK"
"""With this variable at 0, every stage starts by itself."""
ENGINE = "SNAKETUNE_ENGINE"
"""Holds the process id of a local Snakemake run."""

forked_for: int | None = None
"""In a fork: the engine, which is not among its parents."""


def address(engine: int) -> str:
    """Name the socket of the server that works for this process. It is no file, and so goes with the server."""
    return f"\0snaketune-{os.getuid()}-{engine}"


def is_possible() -> bool:
    return sys.platform == "linux" and os.environ.get(SWITCH) != "0"


def dvc_process() -> int:
    """Find the DVC that runs this stage. It starts one through the user's shell, which may stay in between."""
    import psutil

    return forked_for or next(each.pid for each in psutil.Process().parents() if not each.name().endswith("sh"))


def attach(engine: int, request: list[str]) -> None:
    """Have the engine's server run `request`, and exit as that does. Return if there is no server, or it declines."""
    if forked_for or not is_possible():
        return
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.connect(address(engine))
            if not _is_ours(server):
                return
            socket.send_fds(server, [STARTED], [0, 1, 2])
            server.sendall(json.dumps([request, os.getcwd(), dict(os.environ), sys.path]).encode() + b"\n")  # noqa: PTH109
            if server.recv(1) != STARTED:
                return
        except OSError:
            return
        except KeyboardInterrupt:  # while the server was still importing
            sys.exit(130)

        def pass_on(number: int, _: Any) -> None:
            with suppress(OSError):
                server.send(bytes([number]))

        for number in PASSED_ON:
            signal.signal(number, pass_on)
        status = -signal.SIGKILL
        with suppress(OSError, struct.error):
            (status,) = struct.unpack("b", server.recv(1))
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to put back
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def serve(listener: socket.socket, engine: int) -> list[str]:
    """Fork for each command that attaches. Only such a fork returns, in that command's place and with its request."""
    global forked_for
    forked_for = engine
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        command = listener.accept()[0]
        if _is_ours(command) and not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _become(command)
        command.close()


def _is_ours(connection: socket.socket) -> bool:
    """Return whether this user runs the other end. Any user can reach a socket that is no file."""
    _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.getuid()


def _become(command: socket.socket) -> list[str]:
    streams = socket.recv_fds(command, 1, 3)[1]
    with command.makefile("rb") as lines:
        request, folder, variables, sys.path[:] = json.loads(lines.readline())
    ended, alive = os.pipe()
    os.set_blocking(alive, False)
    signal.set_wakeup_fd(alive)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    if stage := os.fork():
        for stream in streams:
            os.close(stream)
        _keep(command, stage, ended)
    signal.set_wakeup_fd(-1)
    for number in (*PASSED_ON, signal.SIGCHLD, signal.SIGALRM):
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    for descriptor, (name, stream) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
        os.dup2(stream, descriptor)
        old = getattr(sys, name)  # which remembers what kind of file it was opened on
        setattr(sys, name, open(descriptor, old.mode, 1, old.encoding, old.errors, closefd=False))  # noqa: SIM115
    for descriptor in (*streams, ended, alive, command.detach()):
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    return request


def _keep(command: socket.socket, stage: int, ended: int) -> NoReturn:
    """Pass the command's signals to the stage, and the stage's exit status to the command."""
    from snaketune.system import process_tree  # which the server has, and a command does not need

    try:
        command.send(STARTED)
        while not (done := os.waitpid(stage, os.WNOHANG))[0]:
            ready = select.select([command.fileno(), ended], [], [])[0]
            if ended in ready:
                os.read(ended, 64)
            elif numbers := command.recv(1):
                os.kill(stage, numbers[0])
            else:
                break
        else:
            command.send(struct.pack("b", min(127, os.waitstatus_to_exitcode(done[1]))))
    finally:
        process_tree.kill_descendants(os.getpid())
        os._exit(0)
