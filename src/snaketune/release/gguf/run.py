"""Makes one type of GGUF file, and scores it under llama.cpp as the model was scored under torch."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from snaketune.data.images import content, summary
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, read_rows
from snaketune.errors import BadRow, UserError
from snaketune.evaluation import rivals, row_selection, run
from snaketune.evaluation.compare import changes_for_gates
from snaketune.evaluation.inputs import Evaluation
from snaketune.evaluation.table import ResultTable
from snaketune.inference.endpoint import openai_format
from snaketune.inference.llama_cpp import grammar, projector, server
from snaketune.inference.llama_cpp.client import gguf_client
from snaketune.inference.saved_model import cached_client
from snaketune.release import request_defaults, weights
from snaketune.release.gguf import files, verdicts
from snaketune.release.resolved import ResolvedRelease
from snaketune.system.files import write_json, write_text
from snaketune.terminal import say, size
from snaketune.tokens import image_ids
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.store import TokenRows

COMPARED_PROMPTS = 50
"""Of the training rows of each dataset, and of each eval."""
TIMED_TOKENS = 64


@dataclass(frozen=True)
class GgufSetup:
    release: ResolvedRelease
    kind: str
    evaluations: list[Evaluation]


def make(given: GgufSetup, out: Path) -> None:
    """Fill `out` with the file, its evals, and the facts that its verdict needs."""
    release, file = given.release, out / verdicts.FILE
    client = cached_client(release.model, True, ["tools"])
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        (exported := Path(scratch, "model")).mkdir()
        weights.write_release(release, exported)
        files.convert(exported, whole := Path(scratch, "whole.gguf"), release.name)
        files.quantize(whole, file, given.kind, client.tokenizer, client.reader.stops)
        sees = release.model.reads_images or any(summary.has_images(each.rows) for each in given.evaluations)
        sight = files.convert_projector(exported, out / projector.FILE, release.name) if sees else None
    with server.GrowingServer(file, client.context, sight) as servers:
        llama = servers.fitting(2 * TIMED_TOKENS)
        facts = {"bytes": file.stat().st_size, "tokens_differ": _other_tokens(given, client.encoder, llama)}
        opening = image_ids.text_of(TokenRows(release.model.tokens, "train")[0][0].ids)[:8]
        facts["tokens_per_second"] = _speed(llama, opening)
        if client.decision:
            write_text(out / grammar.FILE, grammar.gbnf(client.decision.output, llama))
        for evaluation in given.evaluations:
            (folder := out / "evals" / evaluation.name).mkdir(parents=True)
            run.evaluate(replace(evaluation, chooses=False, client=partial(gguf_client, file, servers)), folder)
    differences: dict[str, dict[str, object]] = {}
    for gate in release.spec.require:
        if gate.against:
            ours, rival = ResultTable(out / "evals" / gate.eval), rivals.result_of(gate)
            differences.setdefault(gate.eval, {})[gate.against] = changes_for_gates(ours, rival)
    write_json(out / verdicts.FACTS, facts | {"differences": differences})
    say(f"{size(file.stat().st_size)}, {facts['tokens_per_second']} tokens a second")


def _rows(given: GgufSetup) -> Iterator[Iterator[Row]]:
    for folder in given.release.model.datasets.values():
        yield islice(read_rows(folder / "train.jsonl"), COMPARED_PROMPTS)
    for each in given.evaluations:
        yield (turn.row for turn in row_selection.for_eval(each.name, each.spec, each.rows, each.seed))


def _other_tokens(given: GgufSetup, encoder: Encoder, llama: server.LlamaServer) -> str:
    """Say where llama.cpp's template or tokenizer first reads a chat request otherwise than evaluation does.

    Images are left out, since it marks them in its own way. The scores judge that.
    """
    defaults = request_defaults.defaults_of(request_defaults.training_rows(given.release.model))
    for row in (row for rows in _rows(given) for row in islice(filter(before_last_reply, rows), COMPARED_PROMPTS)):
        try:
            row = content.without_images(row)
            ours, cut = encoder.prompt(defaults.added_to(row), 1)
            request = openai_format.prompt(row)
            if not cut:
                messages, tools = request.pop("messages"), request.pop("tools", None)
                for sent, own in zip(messages, before_last_reply(row), strict=True):
                    sent |= {key: own[key] for key in ("reasoning_content",) if key in own}
                server.require_same_tokens(llama, encoder.tokenizer, messages, tools, ours, **request)
        except BadRow:  # training and the evals have counted it
            continue
        except UserError as error:
            return str(error).rstrip(".")
    return ""


def _speed(llama: server.LlamaServer, ids: list[int]) -> int | None:
    """Measure tokens a second, for one reply at a time."""
    try:
        answer = llama.call("/completion", {"prompt": ids, "n_predict": TIMED_TOKENS, "ignore_eos": True, "top_k": 1})
    except server.UndecodableReply:
        return None
    return round(answer["timings"]["predicted_per_second"])
