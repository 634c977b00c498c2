"""Print a config of Axolotl or LLaMA-Factory as ours.

Each key that is left out, or that differs here, goes to stderr with the reason. One that has no counterpart is refused.
"""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the other tool's config")


def main(options: argparse.Namespace) -> None:
    print(translated(options.file), end="")


def translated(file: Path, workspace: Path | None = None, base: str | None = None) -> str:
    """Return a config as ours, and print the notes on its keys to stderr."""
    from snaketune.importing import translate

    text, notes = translate(file, workspace, base)
    print(*notes, sep="\n", file=sys.stderr)
    return text
