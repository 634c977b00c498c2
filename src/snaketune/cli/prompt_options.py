"""The options that `chat` and `predict` share, and what the model's training rows give where they are left out."""

import argparse
import sys
from typing import Any

from snaketune.data.defaults import load_tools
from snaketune.models.resolved import ResolvedModel
from snaketune.release.request_defaults import RequestDefaults, defaults_of, training_rows


def add_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    """`default` says where the system message and the tools come from otherwise."""
    parser.add_argument("--system", metavar="TEXT", help=f"default: {default}")
    parser.add_argument("--tools", metavar="FILE", help=f"JSON schemas; default: {default}")
    parser.add_argument("--temperature", type=float, default=0, help="default: 0, which is greedy, as in evaluation")
    parser.add_argument("--max-new-tokens", type=int, default=512, metavar="N", help="default: 512")


def resolve(model: ResolvedModel | None, options: argparse.Namespace) -> tuple[str, Any, dict[str, Any]]:
    """Return the system message, tools and template variables: as the options give them, or all training rows do."""
    trained = defaults_of(training_rows(model)) if model else RequestDefaults()
    system = trained.system if options.system is None else options.system
    if system and options.system is None:
        print("(with the system message of its training rows; --system '' leaves it out)", file=sys.stderr)
    if options.tools is not None:
        tools = load_tools("--tools", options.tools) if options.tools else None
    elif tools := _shared_tools(model) if model else None:
        print("(with the tools of its training rows; --tools '' leaves them out)", file=sys.stderr)
    return system, tools, trained.variables


def _shared_tools(model: ResolvedModel) -> Any:
    shared = None
    for row in training_rows(model):
        if not (tools := row.get("tools")) or shared not in (None, tools):
            return None
        shared = tools
    return shared
