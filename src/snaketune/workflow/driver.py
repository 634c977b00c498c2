"""What the Snakefile asks of the package. Snakemake schedules; the plan decides what is stale."""

import gc
import shlex
import sys
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from snaketune import workflow as workflows
from snaketune.backends import slurm
from snaketune.build import graph, runner, store
from snaketune.build.graph import Stage
from snaketune.config import DEFAULT_CONFIG, Config
from snaketune.errors import UserError, nearest
from snaketune.installation import BUNDLED
from snaketune.system import hashes, locks
from snaketune.upstream.snakemake import SnakemakeWorkflow
from snaketune.workflow import frozen_config, markers
from snaketune.workflow.earlier_rules import EarlierRules, RuleStage
from snaketune.workflow.events import WorkflowRun, plainly

WARNING_SECONDS = 300


class Driver(EarlierRules):
    """The plan of one Snakemake workflow, as the inputs, resources and messages of its rules."""

    made: ClassVar[list["Driver"]] = []

    def __init__(self, workflow: Any) -> None:
        gc.freeze()  # or each collection, and the exit, would walk through all of Snakemake's imports
        self.workflow = SnakemakeWorkflow(workflow)
        self.run: WorkflowRun | None = None
        self.checkpoint: Any = None
        if self.workflow.is_main_process:
            with plainly():
                self.run = self._plan()
            self.config, self.twins, stages = self.run.plan.config, self.run.plan.twins, self.run.plan.stages
        else:  # a cluster job or a user's `run:`, which reads the Snakefile again
            self.config, self.twins = Config.model_validate(frozen_config.Frozen.load().config), {}
            stages = graph.build(self.config)
            slurm.SignalRelay()
        self.stages = {name: RuleStage(**vars(stage)) for name, stage in stages.items()}
        self.workflow.config.setdefault("user", self.config.user)
        self.made.append(self)

    @classmethod
    def of_workflow(cls, workflow: Any) -> "Driver":
        """Return the workflow's one driver. A `module` is read again for each `use rule`."""
        return next((driver for driver in cls.made if driver.workflow.workflow is workflow), None) or cls(workflow)

    @classmethod
    def latest(cls) -> "Driver":
        if not cls.made:
            sys.exit("error: result() needs snaketune's rules. Add `include: snakefile()` to the Snakefile.")
        return cls.made[-1]

    def _plan(self) -> WorkflowRun:
        paths, overrides = self.workflow.config_sources(DEFAULT_CONFIG)
        # Whether this run will only look, as for --dag, is not known yet. One that looks needs no lock.
        lock, busy = None, None
        try:
            lock = None if self.workflow.is_dry_run else locks.hold_workspace()
        except UserError as error:
            busy = error
        plan = workflows.plan(paths, overrides, lenient=True)
        if lock:
            markers.match(plan)
        else:
            with suppress(UserError), locks.hold_workspace():
                markers.match(plan)
        usual = [path.resolve() for path in paths] in ([], [DEFAULT_CONFIG.resolve()]) and overrides.keys() <= {"user"}
        return WorkflowRun(self.workflow, plan, lock, busy, in_dvc=usual)

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(kind.target for kind in graph.kinds().values() if kind.target))

    def done(self, stage: Stage) -> str:
        """Return the output of a stage's rule."""
        return str(markers.marker(stage.id))

    def target(self, name: str = "") -> list[str]:
        """Return the inputs of a target. With no name, that is everything but what is only fetched for others."""
        stages = self.stages.values()
        return [self.done(stage) for stage in stages if (stage.kind.target == name if name else stage.kind.wanted)]

    def inputs(self, stage: Stage) -> list[Any]:
        """Return a rule's inputs. A download that another stage needs must not make a current one look stale."""
        stale = {need for need in (stage.id, *stage.needs) if not self.run or not self.run.plan.verdicts[need].current}
        needs = [
            need for need in stage.needs if stage.id in stale or need not in stale or self.stages[need].kind.version
        ]
        earlier: list[Any] = [self.done(self.stages[need]) for need in (*needs, self.twins.get(stage.id)) if need]
        if self.run and (paths := self.run.plan.verdicts[stage.id].identity.paths):
            made = self.run.outputs_for  # asked once every rule is known
            earlier.append(lambda wildcards: [file for named in paths for file in made(named, paths[named])])
        return [str(markers.START), *earlier]

    def known(self, stage_id: str) -> Stage:
        """Return the stage that a user's rule names, or exit."""
        if (stage := self.stages.get(stage_id.removeprefix("results/").rstrip("/"))) is None:
            if self.run:
                self.run.broken = not self.run.started
            sys.exit(f"error: result(): there is no stage '{stage_id}'. {nearest(stage_id, self.stages)}")
        return stage

    def folder(self, stage_id: str) -> str:
        """Return a stage's folder. Until it is current, Snakemake is sent to the checkpoint that waits for it."""
        stage = self.known(stage_id)
        self.checkpoint.get(stage=stage.id)
        return str(stage.result)

    def reason(self, stage: Stage) -> str:
        """Say why a stage runs, as its rule's `message`."""
        verdict = self.run and self.run.plan.verdicts[stage.id]
        reason = verdict and (verdict.reason or "; ".join(verdict.withheld))
        return f"{stage.id}: {reason or 'forced, or an input may change'}".replace("{", "{{").replace("}", "}}")

    def is_local(self, stage: Stage) -> bool:
        return stage.kind.local or stage.remote or bool(self.run and self.run.plan.verdicts[stage.id].withheld)

    def resources(self, stage: Stage) -> dict[str, Any]:
        """Return a rule's resources, as the SLURM plugin names them. The profile gives what the config leaves out."""
        asked = stage.resources
        found: dict[str, Any] = {"gpu": stage.gpus, "slurm_partition": asked.partition}
        if stage.gpus:
            found |= {"gpu_model": getattr(asked, "gpu_model", None)} | slurm.layout(stage)
            lazy = not self.workflow.is_dry_run
            found = {n: partial(self._if_it_works, stage, each) if lazy and each else each for n, each in found.items()}
        found |= {"cpus_per_task": asked.cpus, "mem_mb": asked.mem_mb, "runtime": asked.runtime}
        found["slurm_account"] = asked.account
        # SLURM may send its warning a minute early, which a very short job would get before it can listen.
        if stage.kind.costly and (asked.runtime or 60) > 2:
            found["slurm_extra"] = f"--signal=USR1@{min(WARNING_SECONDS, (asked.runtime or 60) * 15)}"
        return {name: value for name, value in found.items() if value or name == "tasks_per_gpu"}

    def _if_it_works(self, stage: Stage, value: Any, wildcards: Any) -> Any:
        """Return the value, or None if the result is at hand and needs no GPU. Snakemake asks again before the job."""
        if stage.id in (self.run.forced if self.run else frozen_config.Frozen.load().forced):
            return value
        if self.run and not self.run.started:
            return None if self.run.plan.verdicts[stage.id].kept else value
        hashes.read_again()
        with suppress(UserError):  # the job will say it
            return None if store.Shelf().find(stage, runner.identify(self.config, stage)) else value
        return value

    def environment(self, wildcards: Any) -> str | None:
        """Return the conda environment of stages: the driver's own, whatever environments the user's rules have."""
        return sys.prefix if Path(sys.prefix, "conda-meta").is_dir() else None

    @cached_property
    def run_stage(self) -> str:
        return shlex.join([sys.executable, str(BUNDLED / "scripts" / "run_stage.py")])
