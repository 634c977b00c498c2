"""The stage of a `generate` dataset: it writes the kept rows, samples.jsonl and the summary."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from snaketune.data import prepare, splits
from snaketune.data.records import Row
from snaketune.data.rows import held_out_splits
from snaketune.data.splits import leaks
from snaketune.data.splits.writer import SplitWriter
from snaketune.errors import UserError
from snaketune.generate import sampling, selection
from snaketune.generate.sampling import GenerateSetup, Sample
from snaketune.inference import client_for
from snaketune.inference.client import ModelClient
from snaketune.inference.decision import Decision
from snaketune.system.files import read_json, write_json
from snaketune.terminal import say


def make(given: GenerateSetup, out: Path) -> None:
    """Write the dataset. Its held-out rows are those of the dataset that gave the prompts."""
    before, sides = read_json(given.prompts / "summary.json"), held_out_splits(given.prompts)
    for file in (file for side in sides for file in given.prompts.glob(f"{side}.*")):
        shutil.copyfile(file, out / file.name)
    tally, unused, seen = Counter[str](), Counter[str](), set[int]()
    with ExitStack() as stack:
        writer = stack.enter_context(SplitWriter(out, "train"))
        client = client_for(given.model, before["features"]["train"])
        _hold_to_output(client, given)
        for place, row in _kept_rows(given, client, tally, unused, out, stack):
            if given.deduplicate:
                if (content := splits.content_digest(row)) in seen:
                    tally["duplicates"] += 1
                    continue
                seen.add(content)
            writer.add(place, row, json.dumps(row, ensure_ascii=False).encode() + b"\n")
    causes = ", ".join(f"{number:,} {cause.replace('_', ' ')}" for cause, number in unused.most_common() if number)
    if not writer.rows:
        raise UserError(
            f"datasets.{given.name}: none of {tally['replies']:,} replies gives a row ({causes or 'no prompt'}). "
            f"See {out / 'samples.jsonl'}, and change `min_score`, `samples` or `max_new_tokens`; the replies are kept."
        )
    note = f"{tally['replies']:,} model-written replies to {tally['read']:,} prompts, in samples.jsonl"
    summary = {
        **{key: tally[key] for key in ("read", "replies", "duplicates", "leaks_removed")},
        **{"train": writer.rows, **{side: before[side] for side in sides}, "skipped": 0, "unused": dict(+unused)},
        "shapes": dict(writer.shapes),
        "features": before["features"] | {"train": sorted(writer.features)},
        "leaks": leaks.find(out),
        "notes": [f"{note}; not used: {causes}" if causes else note],
    }
    write_json(out / "summary.json", summary)
    for said in prepare.describe(summary):
        say(said)


def _hold_to_output(client: ModelClient, given: GenerateSetup) -> None:
    """Hold a local model to the prompts' `output`. If that is its own, it keeps its calibration, and may abstain."""
    if given.model.spec.endpoint or not (wanted := Decision.read(given.prompts)):
        return
    local: Any = client
    own, theirs = local.decision and local.decision.output, wanted.output
    if own and (set(own.labels), own.several, own.schema) == (set(theirs.labels), theirs.several, theirs.schema):
        return
    if given.model.spec.abstain_below:
        raise UserError(
            f"datasets.{given.name}.generate: '{given.model.name}' abstains by a calibration on other labels "
            f"than those of '{given.prompts.name}'. Give that dataset its labels, or remove `abstain_below`."
        )
    local.decision = wanted


def _kept_rows(
    given: GenerateSetup, client: ModelClient, tally: Counter[str], unused: Counter[str], out: Path, stack: ExitStack
) -> Iterator[tuple[str, Row]]:
    """Yield each row that is kept, with its prompt's place. Every sample, whole or not, goes to samples.jsonl."""
    record = stack.enter_context((out / "samples.jsonl").open("w", encoding="utf-8"))
    for samples in stack.enter_context(closing(sampling.sample(given, client, sampling.prompts_of(given, tally)))):
        tally.update(read=1, replies=len(samples))
        record.writelines(each.line for each in samples)
        for each in samples:
            if each.fault and not unused[each.fault]:
                _warn(each)
            unused.update([each.fault] if each.fault else [])
        asked, whole = samples[0].trajectory, [each for each in samples if not each.fault]
        yield from ((asked.place, row) for row in selection.rows(given.spec, asked.row, whole, unused))


def _warn(sample: Sample) -> None:
    causes = ", ".join(f"{name}: {score}" for name, score in sample.scores.items() if isinstance(score, str))
    why, fault = sample.trajectory.completion.detail or causes, sample.fault.replace("_", " ")
    say(f"warning: {sample.trajectory.place}: a reply is not used: {fault}{why and f' ({why})'}")
