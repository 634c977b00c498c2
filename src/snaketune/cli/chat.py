"""Try a model by hand, with the template that it was trained on. /new starts afresh, and Ctrl-D ends."""

import argparse
import secrets
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snaketune import workflow
from snaketune.cli.show import harmless
from snaketune.data.rows import before_last_reply, read_rows
from snaketune.errors import BadRow, UserError, nearest
from snaketune.stages.files import RESULTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model of the config")
    parser.add_argument("--system", metavar="TEXT", help="default: the one that all its training rows have, if any")
    parser.add_argument("--temperature", type=float, default=0, help="default: 0, which is greedy, as in evaluation")
    parser.add_argument("--max-new-tokens", type=int, default=512, metavar="N", help="default: 512")
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")


def main(options: argparse.Namespace) -> None:
    plan, name = workflow.plan(options.configfile), options.model
    config = plan.config
    if name not in config.models:
        raise UserError(f"there is no model '{name}'. {nearest(name, config.models)}")
    if config.is_reward_model(name):
        raise UserError(f"'{name}' is a reward model, which scores replies and writes none. Name another.")
    if not options.temperature >= 0 or options.max_new_tokens < 1:
        raise UserError("give --temperature 0 or more, and --max-new-tokens 1 or more.")
    trained = bool(config.models[name].data)
    for ancestor in reversed(config.lineage(name)) if trained else ():
        if reason := plan.verdicts[f"models/{ancestor}"].reason:
            raise UserError(f"models/{ancestor} is not current ({reason}). Build it: snakemake --cores 1 train_{name}")

    from snaketune.evaluation.run import tokenizer_for
    from snaketune.models import hardware, inference, loading, suitability
    from snaketune.tokens.encoding import Encoder
    from snaketune.tokens.prepare import context_length
    from snaketune.tokens.store import Tokens

    weights = (loading.trained_weights if trained else loading.starting_weights)(config, name)
    encoder = Encoder(tokenizer_for(config, name, trained, []), context_length(weights.folder) or 2**31)
    model, stops = inference.load(weights, hardware.for_evaluation()), [encoder.stop_id, *loading.stops_of(weights)]
    system = _system_of(config.models[name].data) if options.system is None else options.system
    if system and options.system is None:
        print("(with the system message of its training rows; --system '' leaves it out)", file=sys.stderr)
    opening = [{"role": "system", "content": system}] if system else []
    messages, share = list(opening), None
    while (line := _read()) is not None:
        if line.strip() == "/new":
            messages = list(opening)
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                prompt, cut = encoder.prompt({"prompt": asked}, min(options.max_new_tokens, encoder.max_length // 2))
            except BadRow as fault:
                print(f"error: {fault}", file=sys.stderr)
                continue
            if cut:
                print("(the oldest turns no longer fit, and are left out)", file=sys.stderr)
            if share is None:
                share = suitability.shares_prefixes(model, [Tokens.joined(prompt, [])])
            messages = [*asked, {"role": "assistant", "content": _reply(model, encoder, prompt, stops, share, options)}]


def _system_of(datasets: Iterable[str]) -> str | None:
    """The system message, if every training row opens with the same one."""
    shared = None
    for row in (row for name in datasets for row in read_rows(RESULTS / "datasets" / name / "train.jsonl")):
        turns = before_last_reply(row)
        if not turns or turns[0]["role"] != "system" or shared not in (None, turns[0]["content"]):
            return None
        shared = turns[0]["content"]
    return shared


def _read() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None


def _reply(
    model: Any, encoder: Any, prompt: list[int], stops: list[int], share: bool, options: argparse.Namespace
) -> str:
    import torch
    from transformers import TextStreamer

    from snaketune.models import generation, sampling

    class Streamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            print(harmless(text), end="\n" if stream_end else "", flush=True)

    limit = min(options.max_new_tokens, encoder.max_length - len(prompt))
    seed = [[secrets.randbits(64)]]
    sampler = sampling.Sampler(sampling.Settings(options.temperature), seed) if options.temperature else None
    streamer = Streamer(encoder.tokenizer, skip_special_tokens=True)
    (made,) = generation.generate(
        model, [prompt], [limit], stops, share, sampler=sampler, heard=lambda _, new: streamer.put(torch.tensor(new))
    )
    streamer.end()
    if made[-1] not in stops:
        print(f"(no stop token within {limit:,} tokens)", file=sys.stderr)
    return encoder.tokenizer.decode(made, skip_special_tokens=True)
