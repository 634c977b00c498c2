"""The program behind a `WorkerPool`: a server process, and the workers that it forks on request."""

import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

from snaketune.errors import BadRow, UserError, first_line
from snaketune.system import process_tree
from snaketune.system.workers import CallResult, Status


def _fork_on_request(pipe: Connection) -> None:
    """Serve the pool.

    A service's arguments are answered with a new worker's id or why there is none, a killed one's id with its status.
    """
    service, preload = pipe.recv()
    try:
        if preload:
            preload()
    except UserError as error:
        pipe.send(str(error))
        return
    pipe.send("")
    gc.freeze()
    while True:
        if isinstance(request := pipe.recv(), int):
            pipe.send(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]))
            continue
        with Connection(recv_handle(pipe)) as theirs:
            try:
                pid = os.fork()
            except OSError as error:
                pipe.send(error.strerror)
                continue
            if not pid:
                pipe.close()
                _work(theirs, service, request)
        pipe.send(pid)


def _work(pipe: Connection, service: type, arguments: tuple[Any, ...]) -> NoReturn:
    """Answer calls until the pipe closes."""
    try:
        os.setsid()
        os.set_inheritable(pipe.fileno(), False)
        instance = None
        while True:
            method, given = pipe.recv()
            try:
                instance = instance or service(*arguments)
                pipe.send(CallResult(Status.RETURNED, getattr(instance, method)(*given)))
            except (UserError, BadRow) as error:
                pipe.send(CallResult(Status.RAISED, error))
            except Exception as error:  # as for a value that cannot be pickled
                traceback.print_exc()
                pipe.send(CallResult(Status.RAISED, UserError(f"raised {type(error).__name__}: {first_line(error)}")))
    finally:
        os._exit(0)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a cluster signals every process, and the job must save first
        signal.signal(number, signal.SIG_IGN)
    process_tree.fork_under_keeper(int(sys.argv[2]))
    os.set_inheritable(int(sys.argv[1]), False)
    with suppress(EOFError, ConnectionError):
        _fork_on_request(Connection(int(sys.argv[1])))
