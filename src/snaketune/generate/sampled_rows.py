"""A `generate` dataset: a model's replies to another dataset's training prompts, scored, and the best of them kept."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from snaketune.config.generation import Generate
from snaketune.data import prepare, splits
from snaketune.data.messages import Completion
from snaketune.data.records import Row
from snaketune.data.rows import (
    before_last_reply,
    has_turns,
    held_out_sides,
    placed_rows,
    reference_reply,
    refuse_playing,
)
from snaketune.data.shapes import CONTENT
from snaketune.data.splits import leaks
from snaketune.data.splits.writer import SplitWriter
from snaketune.errors import UserError
from snaketune.inference import client_for
from snaketune.inference.client import ModelClient
from snaketune.inference.request import Request, SamplingParams
from snaketune.models.resolved import ResolvedModel
from snaketune.rollouts import accounts
from snaketune.rollouts.player import Player, Rollout
from snaketune.rollouts.session import MALFORMED_CALLS
from snaketune.scoring import judging
from snaketune.scoring.metric import FINISHED, MAX_TURNS, NOT_APPLICABLE, NOT_FINITE, Played, Prediction, finite
from snaketune.scoring.scorer import Scorer
from snaketune.system.files import read_json, write_json
from snaketune.terminal import say

REPLIES_AT_ONCE = 2048
"""They are scored before more are asked, so a score that cannot work shows early."""
UNSCORED, BELOW = "unscored", "below_min_score"


@dataclass(frozen=True)
class GenerateSetup:
    name: str
    spec: Generate
    deduplicate: bool
    seed: int
    model: ResolvedModel
    graders: dict[str, ResolvedModel]
    prompts: Path


class Sample(NamedTuple):
    message: dict[str, Any]
    score: float | None
    played: Played | None = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self.played.up_to_last_reply[self.played.opening :] if self.played else [self.message]


def prompts_of(given: GenerateSetup, tally: Counter[str]) -> Iterable[tuple[str, Row]]:
    """A prompt that is also held out is not asked."""
    if "text" in read_json(given.prompts / "summary.json")["shapes"]:
        raise UserError(f"datasets.{given.name}.generate.prompts: plain text has no prompt. Name another dataset.")
    held_out = leaks.held_out_prompts(given.prompts, held_out_sides(given.prompts))

    def usable() -> Iterator[tuple[str, Row]]:
        for place, row in placed_rows(given.prompts, "train"):
            leaked = splits.prompt_digest(row) in held_out
            tally["leaks_removed"] += leaked
            yield from [(place, row)] * (not leaked)

    return splits.sample(usable(), given.spec.limit, given.seed) if given.spec.limit else usable()


def requests(given: GenerateSetup, rows: Iterable[tuple[str, Row]]) -> tuple[list[Request], SamplingParams]:
    spec = given.spec
    asked = [
        Request(row, spec.max_new_tokens, n, family)
        for family, (_, row) in enumerate(rows)
        for n in range(spec.samples)
    ]
    return asked, SamplingParams(spec.temperature, spec.top_p, given.seed)


def make(given: GenerateSetup, out: Path) -> None:
    spec, before, sides = given.spec, read_json(given.prompts / "summary.json"), held_out_sides(given.prompts)
    for file in (file for side in sides for file in given.prompts.glob(f"{side}.*")):
        shutil.copyfile(file, out / file.name)
    tally, unused, seen = Counter[str](), Counter[str](), set[int]()
    with ExitStack() as stack:
        writer = stack.enter_context(SplitWriter(out, "train"))
        client = client_for(given.model, before["features"]["train"])
        for place, row, samples in _sampled(given, client, stack, tally, unused, out):
            for made in _kept(spec, row, samples, unused):
                if given.deduplicate and (content := splits.content_digest(made)) in seen:
                    tally["duplicates"] += 1
                    continue
                seen.update([content] if given.deduplicate else [])
                writer.add(place, made, json.dumps(made, ensure_ascii=False).encode() + b"\n")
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


def _sampled(
    given: GenerateSetup, client: ModelClient, stack: ExitStack, tally: Counter[str], unused: Counter[str], out: Path
) -> Iterator[tuple[str, Row, list[Sample]]]:
    """Each prompt with its whole replies. Every reply, whole or not, goes to samples.jsonl."""
    spec, rows, episodes = given.spec, iter(prompts_of(given, tally)), accounts.Tally()
    record = stack.enter_context((out / "samples.jsonl").open("w", encoding="utf-8"))
    graders = {name: judging.grader(model) for name, model in given.graders.items()}
    plain = (score for score in spec.scores if score.name not in graders)
    scorers = {s.name: stack.enter_context(Scorer(s.name, s.options, s.timeout, s.options, s.weight)) for s in plain}
    player = stack.enter_context(Player(f"datasets.{given.name}.generate", spec))
    while part := list(islice(rows, max(1, REPLIES_AT_ONCE // spec.samples))):
        answers, made = _asked(given, client, player, part)
        episodes = accounts.tally(filter(None, (each.played for each in made)), episodes)
        whole = [each for each, answer in zip(made, answers, strict=True) if not answer.fault]
        columns = {name: iter(scorer.score(whole)) for name, scorer in scorers.items()}
        for name, grader in graders.items():
            columns[name] = iter(grader.score([each.context for each in whole], [each.said for each in whole]))
        tally.update(read=len(part), replies=len(answers))
        for first, (place, row) in zip(range(0, len(made), spec.samples), part, strict=True):
            samples = []
            for number, answer in enumerate(answers[first : first + spec.samples]):
                played = made[first + number].played
                parts = {} if answer.fault else {name: next(column) for name, column in columns.items()}
                score = _total(spec, place, parts)
                if fault := answer.fault or (UNSCORED if parts and score is None else ""):
                    if not unused[fault]:
                        why = answer.detail or ", ".join(f"{n}: {s}" for n, s in parts.items() if isinstance(s, str))
                        say(f"warning: {place}: a reply is not used: {fault.replace('_', ' ')}{why and f' ({why})'}")
                    unused[fault] += 1
                else:
                    samples.append(Sample(answer.message, score, played))
                entry = {
                    "place": place,
                    "sample": number,
                    "reply": answer.message,
                    "score": score,
                    "scores": parts,
                    **(accounts.entry(played) if played else {}),
                }
                record.write(json.dumps(entry | ({"fault": fault} if fault else {})) + "\n")
            yield place, row, samples
    if episodes:
        say(accounts.describe(episodes))


def _asked(
    given: GenerateSetup, client: ModelClient, player: Player, rows: list[tuple[str, Row]]
) -> tuple[list[Completion], list[Prediction]]:
    """An episode is not a whole reply if its environment failed, or if it holds a call that should not be learnt."""
    spec, (asked, params) = given.spec, requests(given, rows)
    made = [Prediction(row, reference_reply(row), place=place) for place, row in rows for _ in range(spec.samples)]
    if not any(has_turns(row) for _, row in rows):
        refuse_playing(f"datasets.{given.name}.generate", spec.playing)
        answers = client.generate(asked, params)
        for each, answer in zip(made, answers, strict=True):
            each.take(answer)
        return answers, made
    rollouts = [Rollout(each.place, each.row, request.sample) for each, request in zip(made, asked, strict=True)]
    player.play(client, rollouts, spec.max_new_tokens, params)
    answers = []
    for rollout, each in zip(rollouts, made, strict=True):
        played = rollout.fill(each).played
        assert played
        broken = played.ended * (played.ended not in (FINISHED, MAX_TURNS)) or rollout.answer.fault
        malformed = "malformed_call" * any(kind == MALFORMED_CALLS for kind, _ in played.noted)
        answers.append(rollout.answer._replace(fault=broken or malformed))
    return answers, made


def _total(spec: Generate, place: str, parts: dict[str, float | str]) -> float | None:
    """None unless every score that applies gave a number."""
    for name, part in parts.items():
        if NOT_FINITE in (part, isinstance(part, str) or finite(part)):
            raise UserError(f"{place}: {name} returned NaN or an infinity. Return a finite number, or None.")
    known = [
        (score.weight, part)
        for score in spec.scores
        if (part := parts.get(score.name, NOT_APPLICABLE)) != NOT_APPLICABLE
    ]
    if not known or any(isinstance(part, str) for _, part in known):
        return None
    return round(sum(weight * float(part) for weight, part in known), 12)


def _kept(spec: Generate, row: Row, samples: list[Sample], unused: Counter[str]) -> list[Row]:
    """The rows that one prompt gives. They keep its other columns."""
    others = {key: value for key, value in row.items() if key not in CONTENT or key == "tools"}

    def prompt(sample: Sample) -> list[dict[str, Any]]:
        context = sample.played.messages[: sample.played.opening] if sample.played else before_last_reply(row)
        return [{key: value for key, value in message.items() if key != "weight"} for message in context]

    def history(sample: Sample) -> list[dict[str, Any]]:
        return [each | {"weight": 0} if each["role"] == "assistant" else each for each in prompt(sample)]

    good = [each for each in samples if spec.min_score is None or (each.score or 0) >= spec.min_score]
    if spec.keep == "labels":
        return [{"prompt": prompt(s), "completion": s.messages, "label": s in good} | others for s in samples]
    best = [max(good, key=lambda each: each.score or 0)] if good else []
    if spec.keep == "pairs":
        worst = min(samples, key=lambda each: each.score or 0, default=None)
        if (
            best
            and worst
            and best[0].score != worst.score
            and best[0].messages != worst.messages
            and prompt(best[0]) == prompt(worst)
        ):
            unused["neither_best_nor_worst"] += len(samples) - 2
            return [{"prompt": prompt(worst), "chosen": best[0].messages, "rejected": worst.messages} | others]
        unused["tied" if best else BELOW] += len(samples)
        return []
    kept = best if spec.keep == "best" else good
    unused.update({BELOW: len(samples) - len(good), "not_the_best": len(good) - len(kept)})
    return [{"messages": history(each) + each.messages} | others for each in kept]
