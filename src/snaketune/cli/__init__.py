"""The `snaketune` command. Each subcommand is a module with `add_arguments` and `main`."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from snaketune import terminal
from snaketune.errors import UserError
from snaketune.system import forking

COMMANDS = (
    *("init", "import", "check", "show", "audit", "chat", "predict", "serve", "diff", "history"),
    *("run", "submit", "gc", "doctor", "install"),
)
MODULES = {"import": "import_config"}
"""For a command whose name is a keyword of Python."""


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None and sys.argv[1:2] == ["run"] and "DVC_STAGE" in os.environ:
        forking.attach(forking.dvc_process(), ["dvc", *sys.argv[1:]])
    from importlib.metadata import version

    from snaketune.workflow.job import cause

    parser = argparse.ArgumentParser(prog="snaketune", description="The build system for fine-tuned language models.")
    parser.add_argument("--version", action="version", version=version("snaketune"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{MODULES.get(name, name)}")
        summary = str(module.__doc__).splitlines()[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(main=module.main, command=name)
    options = parser.parse_args(arguments)
    if options.command != "run":  # which has a log for the libraries' warnings
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return options.main(options) or 0
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except (UserError, OSError) as error:
        print(f"error: {cause(error)}", file=terminal.current() or sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
