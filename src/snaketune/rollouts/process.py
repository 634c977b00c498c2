"""The process that has imported an environment's code, and the copies of it that each serve one rollout at a time."""

import gc
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

import jsonschema  # noqa: F401 - once, before the copies are made

from snaketune.errors import BadRow, UserError
from snaketune.rollouts import environments
from snaketune.rollouts.session import Outcome, Session, raised
from snaketune.system import process_tree


def _serve(pipe: Connection) -> None:
    session, name, reply, is_only_episode = None, "", "", False
    while True:
        request, *arguments = pipe.recv()
        answer: tuple[str, Any]
        try:
            if request == "begin":
                row, seed, is_only_episode = arguments
                name, session, reply = row["environment"]["name"], None, ""
                session = Session.of(row, seed)
                answer = "done", Outcome(session.messages, session.noted)
            else:
                assert session
                reply = arguments[0] if arguments else reply
                outcome = Outcome(None, []) if request == "close" else session.step(*arguments[1:])
                if outcome.answer is None or request == "last step":
                    outcome = outcome._replace(episode=session.close(), score=session.score(name, reply))
                    if is_only_episode:  # the instance's finalizers run before its process is killed
                        session = None
                        environments.forget()
                        gc.collect()
                answer = "done", outcome
        except environments.Busy as error:
            answer = "busy", str(error)
        except (UserError, BadRow) as error:
            answer = "fault", str(error).rstrip(".")
        except Exception as error:
            answer = "fault", raised(error, name)
        pipe.send(answer)


def _copy_on_request(pipe: Connection) -> None:
    """Answer None with the id of a new copy, or why there is none, and the id of a killed copy with its status."""
    try:
        for name in pipe.recv():
            environments.maker(name)
    except UserError as error:
        pipe.send(str(error))
        return
    pipe.send("")
    gc.freeze()
    while True:
        if ended := pipe.recv():
            pipe.send(os.waitstatus_to_exitcode(os.waitpid(ended, 0)[1]))
            continue
        with Connection(recv_handle(pipe)) as theirs:
            try:
                pid = os.fork()
            except OSError as error:
                pipe.send(error.strerror)
                continue
            if not pid:
                pipe.close()
                _work(theirs)
        pipe.send(pid)


def _work(pipe: Connection) -> NoReturn:
    try:
        os.setsid()
        os.set_inheritable(pipe.fileno(), False)
        with suppress(EOFError, ConnectionError):
            _serve(pipe)
    finally:
        os._exit(0)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a cluster signals every process, and the job must save first
        signal.signal(number, signal.SIG_IGN)
    process_tree.fork_under_keeper(int(sys.argv[2]))
    os.set_inheritable(int(sys.argv[1]), False)
    with suppress(EOFError, ConnectionError):
        _copy_on_request(Connection(int(sys.argv[1])))
