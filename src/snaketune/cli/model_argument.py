"""Finds what the first argument of `chat`, `predict` and `serve` names: a model, a release or a GGUF file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from snaketune.build import stamps
from snaketune.build.plan import Plan
from snaketune.data.output.spec import OutputSpec
from snaketune.errors import UserError
from snaketune.evaluation import gates
from snaketune.inference.llama_cpp import grammar, programs
from snaketune.models.resolved import ResolvedModel
from snaketune.system import hashes
from snaketune.workspace import current, current_model

if TYPE_CHECKING:
    from snaketune.models.loading import Weights


@dataclass(frozen=True)
class NamedModel:
    """A model of the config, or a release of one."""

    name: str
    model: ResolvedModel
    release: Path | None = None
    is_adapter: bool = False
    """The release holds an adapter alone."""

    def weights(self) -> "Weights":
        """Find the weights that were evaluated, or for a release those that ship."""
        from snaketune.inference.saved_model import weights_for

        own = weights_for(self.model, bool(self.model.spec.data))
        if not self.release:
            return own
        if self.is_adapter:
            return replace(own, adapter=self.release)
        return replace(own, folder=self.release, adapter=None, quantized=False)


def local_model(plan: Plan, argument: str) -> NamedModel:
    """Find a current model of the config, or `releases/NAME`. It must be one that writes replies."""
    if (stage := argument.rstrip("/").removeprefix("results/")).startswith("releases/"):
        folder, name = current(plan, stage), plan.stages[stage].name
        if failed := plan.verdicts[stage].withheld:
            raise UserError(f"{stage} is withheld ({failed[0]}). To try its model, name that.")
        release = plan.config.releases[name]
        found = NamedModel(name, ResolvedModel.from_config(plan.config, gates.chosen(release)), folder, release.adapter)
    else:
        found = NamedModel(stage, current_model(plan, stage))
    if found.model.calibration:
        current(plan, f"calibrations/{found.model.name}")
    if found.model.is_reward_model:
        raise UserError(f"'{found.model.name}' is a reward model, which scores replies and writes none. Name another.")
    return found


def gguf_file(argument: str) -> Path:
    if not (file := Path(argument).expanduser()).is_file():
        raise UserError(f"{argument}: there is no such file. Check its name.")
    programs.program("llama-server")
    return file


def output_for(file: Path, model: ResolvedModel | None = None) -> OutputSpec | None:
    """Find what a GGUF file's replies are held to: its model's `output`, or that of the release it lies in."""
    if model and model.calibration:
        return OutputSpec.read(model.calibration)
    return OutputSpec.read(file.parent) if (file.parent / grammar.FILE).exists() else None


def model_in(file: Path, plan: Plan) -> ResolvedModel | None:
    """Find the model of the current release that holds a file with these bytes, so that a copy is prompted alike."""
    for release, spec in plan.config.releases.items():
        stamp = stamps.read(plan.stages[stage := f"releases/{release}"].result)
        if stamp and plan.verdicts[stage].current and hashes.of_file(file) in stamp["files"].values():
            return ResolvedModel.from_config(plan.config, gates.chosen(spec))
    return None
