"""Samples a model's replies to another dataset's training prompts, and scores them."""

import json
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from snaketune.config.generation import Generate
from snaketune.data import splits
from snaketune.data.checks.output import form_of
from snaketune.data.messages import Completion
from snaketune.data.output.form import ReplyForm
from snaketune.data.output.spec import OutputSpec
from snaketune.data.records import Row
from snaketune.data.rows import has_turns, held_out_splits, placed_rows, reference_reply, refuse_playing
from snaketune.data.splits import leaks
from snaketune.errors import BadRow, UserError
from snaketune.inference.client import ModelClient
from snaketune.inference.request import Request, SamplingParams
from snaketune.models.resolved import ResolvedModel
from snaketune.rollouts import episode_stats
from snaketune.rollouts.player import Player
from snaketune.rollouts.session import MALFORMED_CALLS
from snaketune.rollouts.trajectory import FINISHED, MAX_TURNS, Trajectory
from snaketune.scoring import unscored
from snaketune.scoring.metric import Score
from snaketune.scoring.scorer import Scorer
from snaketune.system.files import read_json
from snaketune.terminal import say

REPLIES_AT_ONCE = 2048
"""They are scored before more are asked, so a score that cannot work shows early."""
UNSCORED, MISFIT = "unscored", "breaks_output"


@dataclass(frozen=True)
class GenerateSetup:
    """What the stage of one `generate` dataset is given."""

    name: str
    spec: Generate
    deduplicate: bool
    seed: int
    model: ResolvedModel
    graders: dict[str, ResolvedModel]
    prompts: Path

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(self.spec.temperature, self.spec.top_p, self.seed)


class Sample(NamedTuple):
    """One reply or episode, with its scores."""

    trajectory: Trajectory
    scores: dict[str, Score]
    total: float | None
    fault: str
    """Why no row can be made of it."""

    @property
    def line(self) -> str:
        """Its line of samples.jsonl."""
        made = self.trajectory
        entry = {"place": made.place, "sample": made.sample, "reply": made.completion.message}
        entry |= {"score": self.total, "scores": self.scores, **episode_stats.entry(made)}
        return json.dumps(entry | ({"fault": self.fault} if self.fault else {})) + "\n"


def prompts_of(given: GenerateSetup, tally: Counter[str]) -> Iterable[tuple[str, Row]]:
    """Return the rows to be asked, with their places. A prompt that is also held out is counted and left out."""
    if "text" in read_json(given.prompts / "summary.json")["shapes"]:
        raise UserError(f"datasets.{given.name}.generate.prompts: plain text has no prompt. Name another dataset.")
    held_out = leaks.held_out_prompts(given.prompts, held_out_splits(given.prompts))

    def usable() -> Iterator[tuple[str, Row]]:
        for place, row in placed_rows(given.prompts, "train"):
            if splits.prompt_digest(row) in held_out:
                tally["leaks_removed"] += 1
            else:
                yield place, row

    return splits.sample(usable(), given.spec.limit, given.seed) if given.spec.limit else usable()


def requests(spec: Generate, rows: Iterable[tuple[str, Row]]) -> list[Request]:
    """Make a request for each sample of each row."""
    return [
        Request(row, spec.max_new_tokens, sample, prefix_group=number)
        for number, (_, row) in enumerate(rows)
        for sample in range(spec.samples)
    ]


def sample(
    given: GenerateSetup, client: ModelClient, rows: Iterable[tuple[str, Row]]
) -> Generator[list[Sample], None, None]:
    """Yield the samples of each row, whole or not."""
    spec, rows, episodes = given.spec, iter(rows), episode_stats.Tally()
    at = f"datasets.{given.name}.generate"
    form = form_of(at, output) if (output := OutputSpec.read(given.prompts)) else None
    with Scorer.for_rewards(spec.scores, given.graders) as scorer, Player(at, spec) as player:
        scorer.load()
        while part := list(islice(rows, max(1, REPLIES_AT_ONCE // spec.samples))):
            made = [Trajectory(row, reference_reply(row), place, n) for place, row in part for n in range(spec.samples)]
            if any(has_turns(row) for _, row in part):
                player.play(client, made, spec.max_new_tokens, given.params)
            else:
                refuse_playing(at, spec.playing)
                for each, completion in zip(made, client.generate(requests(spec, part), given.params), strict=True):
                    each.set_reply(_in_form(completion, form) if form and not completion.fault else completion)
            episodes, samples = episode_stats.tally(made, episodes), _scored(scorer, made)
            yield from (samples[first : first + spec.samples] for first in range(0, len(samples), spec.samples))
    if episodes:
        say(episode_stats.describe(episodes))


def _in_form(reply: Completion, form: ReplyForm) -> Completion:
    """Write a reply as a row of the prompts' dataset would be. An endpoint's is held to no grammar."""
    try:
        if fault := form.misfit(value := form.read(reply.content)):
            raise fault
    except BadRow as fault:
        return reply._replace(fault=MISFIT, detail=str(fault))
    return reply._replace(content=form.write(value), reasoning="", tool_calls=[])


def _scored(scorer: Scorer, trajectories: list[Trajectory]) -> list[Sample]:
    faults = list(map(_fault, trajectories))
    columns, samples = scorer.score(trajectories, faults), []
    for column in columns.values():
        column.require_finite()
    for index, (trajectory, fault) in enumerate(zip(trajectories, faults, strict=True)):
        scores = {} if fault else {name: column.scores[index] for name, column in columns.items()}
        total = unscored.weighted_sum(columns, index)
        samples.append(Sample(trajectory, scores, total, UNSCORED if scores and total is None else fault))
    return samples


def _fault(made: Trajectory) -> str:
    """Say why it is no whole reply. An episode is none if it was broken off, or holds a call not to be learnt."""
    if made.ended not in ("", FINISHED, MAX_TURNS):
        return made.ended
    return made.completion.fault or ("malformed_call" if MALFORMED_CALLS in dict(made.noted) else "")
