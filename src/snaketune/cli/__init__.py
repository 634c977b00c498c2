"""The `snaketune` command. Each subcommand is a module with `add_arguments` and `main`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from snaketune.errors import UserError
from snaketune.workflow.job import cause

COMMANDS = ("init", "check", "show", "run", "submit", "gc")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="snaketune", description="The build system for fine-tuned language models.")
    parser.add_argument("--version", action="version", version=version("snaketune"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = str(module.__doc__).splitlines()[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    options = parser.parse_args(arguments)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error" if options.main.__module__[-3:] != "run" else "warning")
    try:
        return options.main(options) or 0
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except (UserError, OSError) as error:
        from snaketune import terminal

        print(f"error: {cause(error)}", file=terminal.current() or sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
