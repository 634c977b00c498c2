"""Early stopping: measures a metric on held-out rows now and then, and says when it has ceased to improve."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from accelerate.utils import gather_object

from snaketune.compute.cpu import cpu_matmul
from snaketune.compute.runner import ModelRunner
from snaketune.errors import UserError
from snaketune.evaluation import aggregate, encoded_rows, labels, predict, row_selection, scores
from snaketune.evaluation.inputs import Evaluation
from snaketune.evaluation.table import Column, by_id
from snaketune.inference.local import LocalClient
from snaketune.inference.torch_model import TorchModel
from snaketune.rollouts.player import Player
from snaketune.scoring import unscored
from snaketune.terminal import say
from snaketune.training import settings
from snaketune.training.context import RunContext
from snaketune.training.method import Method


class Stopper:
    """Decides on early stopping. All that it knows is in the history's `checks`, which each checkpoint holds."""

    def __init__(self, method: Method) -> None:
        self.run, spec = method.run, method.run.spec
        assert spec.early_stopping
        self.spec, self.checks = spec.early_stopping, self.run.history.checks
        self.every = settings.steps_between_checks(spec, self.run.schedule)
        self.sign = scores.direction_of(self.spec.as_eval("its own"), self.spec.metric)
        self.measure: Callable[[], dict[str, float]] = lambda: {"value": method.held_out_loss()}

    @property
    def best(self) -> dict[str, Any]:
        """The best check so far."""
        best = self.checks[0]
        for check in self.checks:
            better = self.sign * (check["value"] - best["value"]) > self.spec.min_delta
            best = check if _lacks_rows(best, check) or (better and not _lacks_rows(check, best)) else best
        return best

    @property
    def is_over(self) -> bool:
        return bool(self.checks) and len(self.checks) - 1 - self.checks.index(self.best) >= self.spec.patience

    def prepare(self, as_it_started: Callable[[], ModelRunner]) -> None:
        """Get ready to measure the metric. The argument gives the model before any training."""
        if self.spec.metric != "loss":
            self.measure = partial(_Metric(self.run, as_it_started).check, self.sign)

    def after_step(self) -> None:
        """Make a check, if one is due."""
        state, step = self.run.state, self.run.state.global_step
        if step % self.every and step < state.max_steps:
            return
        self.checks.append({"step": step, **gather_object([self.measure()])[0]})
        state.best_global_step = self.best["step"]
        if self.spec.metric != "loss":
            say(f"{self.run.test.split} {self.spec.metric} {self.checks[-1]['value']:.3f} at step {step}")


def _lacks_rows(check: dict[str, float], other: dict[str, float]) -> bool:
    """Whether a value rests on too few of the rows that another check could score, to be compared with that."""
    return "rows" in check and "rows" in other and unscored.too_many(other["rows"] - check["rows"], other["rows"])


class _Metric:
    """An eval of one metric, on the model as it is in memory."""

    def __init__(self, run: RunContext, as_it_started: Callable[[], ModelRunner]) -> None:
        self.run, resolved, side = run, run.trainee.resolved, run.test.split
        assert resolved.spec.early_stopping
        self.name, self.metric = f"{resolved.name}.early_stopping", resolved.spec.early_stopping.metric
        folders = [resolved.datasets[name] for name in resolved.spec.data]
        spec = resolved.spec.early_stopping.as_eval(folders[0].name)
        self.given = Evaluation(self.name, spec, resolved.seed, resolved, resolved.judges, None, folders[0], None)
        rows, asked = row_selection.for_stopping(resolved, side)
        encoder = run.reader.encoder
        self.player = run.held.enter_context(Player(f"models.{resolved.name}", resolved.spec))
        # The tokens stage has refused or counted the bad rows.
        self.cases = encoded_rows.encode_turns(asked, encoder, True, resolved.is_reward_model, run.trainee.work)
        trained_on = {folder: None for each in resolved.ancestors for folder in each.datasets.values()}
        self.choices = cache(lambda: labels.candidates(rows, trained_on, spec, encoder, True))
        self.margins: list[float | None] = []
        if self.metric == "preference_accuracy" and not resolved.is_reward_model:
            self._predict(as_it_started())
            self.margins = [case.trajectory.likelihoods.margin for case in self.cases]

    def _predict(self, runner: ModelRunner) -> None:
        run = self.run
        run.weights_changed()
        client = LocalClient(TorchModel(runner), run.reader, run.context_length, decision=run.decision)
        with run.not_training(runner.model):
            predict.measure(client, self.cases, self.choices)
            if asked := predict.to_answer(self.cases, bool(client.decision)):
                with cpu_matmul.installed(runner.model):
                    predict.replies(client, self.player, asked, self.given.spec.max_new_tokens)

    def check(self, direction: int) -> dict[str, float]:
        """Measure the metric's `value`, with each missing row at the worst, and count the `rows` behind it."""
        self._predict(self.run.runner)
        predict.compare_with_start(self.cases, self.margins, self.given.model.is_reward_model)
        entries = scores.entries(self.given, self.cases)
        found = aggregate.summarize(self.name, entries, self.metric, "models")
        ends = scores.range_of(self.given, self.metric, self.cases)
        column = replace(Column.from_rows(by_id(entries), self.metric), range=ends)
        if (value := column.at_worst(direction)) is None:
            raise UserError(f"models.{self.name}: {self.metric} returned NaN or an infinity. Return finite numbers.")
        return {"value": value, "rows": len(column.counted) if ends else found["n"]}
