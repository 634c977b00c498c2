"""The process that has imported an environment's code, and the copies of it that each serve one rollout at a time."""

import math
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import jsonschema  # noqa: F401 - once, before the copies are made

from snaketune.errors import BadRow, UserError
from snaketune.tasks.playing import forms
from snaketune.tasks.playing.session import Outcome, Session, raised


def _serve(pipe: Connection, timeout: float) -> None:
    session, name, reply = None, "", ""
    while True:
        request, *arguments = pipe.recv()
        # Should the job be killed meanwhile, the kernel ends a call that hangs.
        signal.alarm(min(math.ceil(timeout) + 600, 2**30))
        answer: tuple[str, Any]
        try:
            if request == "begin":
                name, session, reply = arguments[0]["environment"]["name"], None, ""
                session = Session.of(*arguments)
                answer = "done", Outcome(session.messages, [])
            else:
                assert session
                reply = arguments[0] if arguments else reply
                outcome = Outcome(None, []) if request == "close" else session.step(*arguments[1:])
                if outcome.answer is None or request == "last step":
                    outcome = outcome._replace(episode=session.close(), score=session.score(name, reply))
                answer = "done", outcome
        except forms.Busy as error:
            answer = "busy", str(error)
        except (UserError, BadRow) as error:
            answer = "fault", str(error).rstrip(".")
        except Exception as error:
            answer = "fault", raised(error, name)
        signal.alarm(0)
        pipe.send(answer)


def _copy_on_request(pipe: Connection) -> None:
    names, timeout = pipe.recv()
    try:
        for name in names:
            forms.maker(name)
    except UserError as error:
        pipe.send(str(error))
        return
    pipe.send("")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        theirs = recv_handle(pipe)
        if not (pid := os.fork()):
            try:
                os.setsid()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                pipe.close()
                with suppress(EOFError, ConnectionError):
                    _serve(Connection(theirs), timeout)
            finally:
                os._exit(0)
        os.close(theirs)
        pipe.send(pid)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a cluster signals every process, and the job must save first
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        _copy_on_request(Connection(int(sys.argv[1])))
