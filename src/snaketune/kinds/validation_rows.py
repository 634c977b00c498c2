"""Which rows a model must not train on, because they will choose its step, choose among it and others, or calibrate it.

They are held out as it trains, and are no part of its key: a model that was stored without them stays current.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from snaketune import tasks
from snaketune.config import Config
from snaketune.data.splits import drawn_validation
from snaketune.data.splits.drawn_validation import Draw
from snaketune.kinds import calibrations, tokens
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import RESULTS, discard


@dataclass(frozen=True)
class HoldOut:
    """The training rows that a model sets aside as validation rows."""

    choices: tuple[tuple[Draw, ...], ...]
    """For each choice, the datasets whose validation rows would make it. They are drawn only if none has any."""
    origins: tuple[tuple[str, Path, bool], ...]
    """Each dataset of the model, the one whose prompts it has, and whether its bad rows may be skipped."""
    seed: int
    calibrations: tuple[tuple[Draw, ...], ...] = ()
    """The same as `choices`, but a calibration can do without."""

    @property
    def needs(self) -> list[str]:
        return [f"datasets/{draw.folder.name}" for choice in (*self.choices, *self.calibrations) for draw in choice]

    def inputs(self) -> set[int]:
        """Return the digests of the inputs to hold out."""

        def lacking(choices: tuple[tuple[Draw, ...], ...]) -> Iterator[Draw]:
            return (draw for choice in choices if all(draw.is_needed for draw in choice) for draw in choice)

        draws = [*lacking(self.choices), *filter(Draw.can_calibrate, lacking(self.calibrations))]
        return {each for draw in draws for each in draw.inputs()}

    @contextmanager
    def applied(
        self, model: ResolvedModel, inputs: set[int], scratch: Path | None = None
    ) -> Iterator[tuple[ResolvedModel, int]]:
        """Give the model with datasets and tokens that hold these inputs out, and the number of rows that it loses."""
        if not inputs:
            yield model, 0
            return
        discard(scratch := scratch or Path(tempfile.mkdtemp()))
        folders = {name: scratch / "datasets" / name for name in model.datasets}
        try:
            rows = sum(
                drawn_validation.copy_without(model.datasets[n], origin, inputs, folders[n])
                for n, origin, _ in self.origins
            )
            (scratch / "tokens").mkdir()
            may_skip = {folders[name]: skips for name, _, skips in self.origins}
            tokens.tokenize(model, may_skip, self.seed, scratch / "tokens")
            yield replace(model, datasets=folders, tokens=scratch / "tokens", drawn=sorted(inputs)), rows
        finally:
            discard(scratch)


def hold_out(config: Config, name: str) -> HoldOut:
    """Collect what a model holds out, also for its descendants, which would otherwise learn those rows from it."""
    heirs = [each for each in config.models if name in config.ancestry(each)]
    own = {heir: tuple(dict.fromkeys(_draw(config, data) for data in config.models[heir].data)) for heir in heirs}
    choices = [own[heir] for heir in heirs if config.models[heir].is_steered]
    calibrated = tuple(own[heir] for heir in heirs if calibrations.has_labels(config, heir))
    choices += [(draw,) for heir in heirs for each in config.evals if (draw := for_best(config, each, heir))]
    origins = tuple(
        (data, RESULTS / "datasets" / config.origin(data), config.datasets[data].skip_bad_rows)
        for data in config.models[name].datasets
    )
    return HoldOut(tuple(dict.fromkeys(choices)), origins, config.seed, calibrated)


def for_best(config: Config, evaluation: str, model: str) -> Draw | None:
    """Return where the rows come from by which an eval chooses between this model and others.

    That is the eval's own dataset or, if it has only test rows, the one that the first of those models trains on.
    """
    spec = config.evals[evaluation]
    choosing = (each for each in config.releases.values() if each.best and each.best.eval == evaluation)
    among = [each.model for each in choosing if len(each.model) > 1]
    if not any(model in models for models in among) or not spec.data or spec.split != "test":
        return None
    dataset = config.datasets[config.origin(spec.data)]
    only_tests = dataset.split.test == 1 and not dataset.source.validation
    return _draw(config, next(iter(config.models[among[0][0]].data)) if only_tests else spec.data)


def metrics_of(config: Config, evaluation: str) -> list[str]:
    """Name the metrics of an eval by which a release chooses."""
    choices = filter(None, (release.best for release in config.releases.values()))
    return sorted({best.metric for best in choices if best.eval == evaluation})


def _draw(config: Config, data: str) -> Draw:
    origin = config.origin(data)
    return Draw(RESULTS / "datasets" / origin, tasks.group_column(config.datasets[origin]), config.seed)
