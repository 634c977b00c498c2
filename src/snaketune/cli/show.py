"""Show rows as a model sees them, with trained tokens between ⟦ and ⟧."""

from __future__ import annotations

import argparse
import os
import re
import sys
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from snaketune import workflow
from snaketune.errors import UserError, nearest
from snaketune.tokens.loading import load_tokenizer
from snaketune.training.method import method_class
from snaketune.workflow import early_stages
from snaketune.workspace import current

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
CONTROL_OR_MARK = re.compile(f"{CONTROL.pattern}|[⟦⟧⟨⟩]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("--rows", "-n", type=int, default=3, help="how many (default: 3)")
    parser.add_argument("--first", type=int, default=1, metavar="ROW", help="the row to start from (default: 1)")
    parser.add_argument("--split", choices=("train", "validation", "test"), default="train")
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")


def main(options: argparse.Namespace) -> None:
    from snaketune.tokens.store import TokenRows

    plan = workflow.plan(options.configfile)
    if options.model not in plan.config.models:
        raise UserError(f"there is no model '{options.model}'. {nearest(options.model, plan.config.models)}")
    if not plan.config.models[options.model].data:
        raise UserError(f"'{options.model}' has no `data`, so there are no rows to show. Name a model that trains.")
    plan, errors = early_stages.build(options.configfile, plan, [plan.config.tokens_of(options.model)])
    early_stages.raise_all(errors)
    folder = current(plan, plan.config.tokens_of(options.model))
    if not (folder / f"{options.split}.ids").exists():
        raise UserError(f"there are no {options.split} rows. Give the dataset a `split.{options.split}`.")
    rows = TokenRows(folder, options.split)
    if not 1 <= options.first <= len(rows) or options.rows < 1:
        raise UserError(f"there are {len(rows):,} {options.split} rows. Give --first and --rows from 1 to that.")
    tokenizer = load_tokenizer(folder / "tokenizer", plan.config.trusts_code(options.model))
    colour = sys.stdout.isatty() and "NO_COLOR" not in os.environ
    method = method_class(plan.config.models[options.model])
    print(method.legend)
    for row in range(options.first - 1, min(len(rows), options.first - 1 + options.rows)):
        for index, (ids, trained) in enumerate(rows[row]):
            label = method.sequence_label(rows, row, index)
            which = f", {label}" if label else ""
            print(f"\n--- row {row + 1:,} of {len(rows):,}{which}: {len(ids):,} tokens, {int(trained.sum()):,} trained")
            print(marked(tokenizer, ids.tolist(), trained.tolist(), colour))


def harmless(text: str, escaped: re.Pattern[str] = CONTROL) -> str:
    """Escape the characters that would steer the terminal."""
    return escaped.sub(lambda found: ascii(found[0])[1:-1], text)


def _spelt(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    """Decode a run of text, or mark a run of an image's tokens."""
    from snaketune.tokens import image_ids

    if ids[0] < image_ids.IMAGE:
        return harmless(tokenizer.decode(ids), CONTROL_OR_MARK)
    names = " and ".join(f"image {name[:8]}" for name in image_ids.names_in(ids))
    return f"⟨{names or 'more of it'}: {len(ids):,} tokens⟩"


def marked(tokenizer: PreTrainedTokenizerBase, ids: list[int], trained: list[int], colour: bool) -> str:
    """Decode tokens, with the trained ones between ⟦ and ⟧."""
    from snaketune.tokens.image_ids import IMAGE

    pieces = []
    for is_trained, run in groupby(zip(ids, trained, strict=True), key=lambda pair: pair[1]):
        runs = groupby((token for token, _ in run), lambda token: token >= IMAGE)
        text = "".join(_spelt(tokenizer, list(own)) for _, own in runs)
        pieces.append(text if not is_trained else f"\x1b[1;32m⟦{text}⟧\x1b[0m" if colour else f"⟦{text}⟧")
    return "".join(pieces)
