"""A workspace for notebooks and programs."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snaketune import workflow
from snaketune.build.plan import Plan
from snaketune.config import DEFAULT_CONFIG
from snaketune.errors import UserError, nearest
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class Workspace:
    """A workspace's folder, to plan, run and read from Python.

    Each call reads the config anew. While one lasts, the workspace is the process's working directory.
    """

    def __init__(self, folder: str | os.PathLike[str] = ".") -> None:
        self.folder = Path(folder).expanduser().resolve()
        if not (self.folder / DEFAULT_CONFIG).is_file():
            raise UserError(f"{self.folder}: has no {DEFAULT_CONFIG}. Make a workspace with `snaketune init DIR`.")

    def plan(self) -> dict[str, str]:
        """Return each stale stage, and why it would run."""
        with chdir(self.folder):
            plan = workflow.plan()
        return {stage.id: plan.verdicts[stage.id].reason for stage in plan.stale}

    def run(self, *targets: str, options: Sequence[str] = ()) -> None:
        """Build targets, or stages such as `models/sql`; with none, everything. `options` are Snakemake's."""
        with chdir(self.folder):
            stages = workflow.plan(lenient=True).stages
        command = [sys.executable, "-m", "snakemake", *(stages[t].rule if t in stages else t for t in targets)]
        command += options or ["--cores", "1"]
        if not any((self.folder / name).exists() for name in ("Snakefile", "workflow/Snakefile")):
            command += ["--snakefile", workflow.snakefile()]
        said: list[str] = []
        with subprocess.Popen(command, cwd=self.folder, stderr=subprocess.PIPE, text=True, errors="replace") as run:
            try:
                for line in run.stderr or ():
                    print(line, end="", file=sys.stderr, flush=True)
                    said.append(line)
            except KeyboardInterrupt:
                run.terminate()  # training saves a checkpoint first
                run.communicate()
                raise
        if run.returncode:
            first = next((number for number, line in enumerate(said) if line.startswith("error: ")), -20)
            raise UserError("".join(said[first:]).removeprefix("error: ").strip())

    def metrics(self, eval: str, model: str) -> dict[str, Any]:
        """Return the metrics.json of a model on an eval. Raise if it is not current."""
        with chdir(self.folder):
            return read_json(current(workflow.plan(lenient=True), f"evals/{eval}/{model}") / "metrics.json")

    def load(self, model: str) -> "tuple[PreTrainedModel, PreTrainedTokenizerBase]":
        """Load a current model of the config and its tokenizer, as evaluation loads them: on a GPU if there is one."""
        with chdir(self.folder):
            resolved = current_model(workflow.plan(lenient=True), model)
            from snaketune.inference.saved_model import tokenizer_for, weights_for
            from snaketune.models import hardware, loading

            trained, device = bool(resolved.spec.data), hardware.for_evaluation()
            weights = weights_for(resolved, trained)
            return loading.load(weights, device, device.dtype).model, tokenizer_for(resolved, trained, [])


def current(plan: Plan, stage: str) -> Path:
    """Return the folder of a stage's result. Raise if it is not current."""
    if stage not in plan.stages:
        raise UserError(f"there is no stage '{stage}'. {nearest(stage, plan.stages)}")
    if reason := plan.verdicts[stage].reason:
        raise UserError(f"{stage} is not current ({reason}). Build it: snakemake --cores 1 {plan.stages[stage].rule}")
    return plan.stages[stage].result


def current_model(plan: Plan, name: str) -> ResolvedModel:
    """Return a model that can be loaded. Raise if it or an ancestor is not current."""
    if name not in plan.config.models:
        raise UserError(f"there is no model '{name}'. {nearest(name, plan.config.models)}")
    model = ResolvedModel.from_config(plan.config, name)
    if model.spec.endpoint:
        raise UserError(f"'{name}' is an endpoint, which has no weights here. Name a model with a `base` or `parent`.")
    for ancestor in reversed(model.ancestors) if model.spec.data else ():
        current(plan, f"models/{ancestor.name}")
    return model
