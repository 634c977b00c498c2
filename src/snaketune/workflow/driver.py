"""What the Snakefile asks of the package. Snakemake schedules; the plan decides what is stale."""

import gc
import shlex
import sys
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from snakemake.common.configfile import load_configfile

from snaketune import workflow as workflows
from snaketune.backends import slurm
from snaketune.build import graph, runner, store
from snaketune.build.graph import Kind, Stage
from snaketune.config import DEFAULT_CONFIG, Config
from snaketune.errors import UserError, nearest
from snaketune.system import hashes, locks
from snaketune.workflow import frozen, markers
from snaketune.workflow.events import WorkflowRun, plainly

WARNING_SECONDS = 300


class RuleStage(Stage):
    """A stage as rules see it. A workspace may hold its own copy of an earlier release's rules, which say `does`."""

    @property
    def does(self) -> Kind:
        return self.kind


class Driver:
    made: ClassVar[list["Driver"]] = []

    def __init__(self, workflow: Any) -> None:
        gc.freeze()  # or each collection, and the exit, would walk through all of Snakemake's imports
        self.workflow = workflow
        self.run: WorkflowRun | None = None
        self.checkpoint: Any = None
        if workflow.is_main_process:
            with plainly():
                self.run = self._plan()
            self.config, self.twins, stages = self.run.plan.config, self.run.plan.twins, self.run.plan.stages
        else:  # a cluster job or a user's `run:`, which reads the Snakefile again
            self.config, self.twins = Config.model_validate(frozen.Frozen.load().config), {}
            stages = graph.build(self.config)
            slurm.Relay()
        self.stages: dict[str, Stage] = {name: RuleStage(**vars(stage)) for name, stage in stages.items()}
        workflow.config.setdefault("user", self.config.user)
        self.made.append(self)

    @classmethod
    def of_workflow(cls, workflow: Any) -> "Driver":
        """A `module` is read again for each `use rule`."""
        return next((driver for driver in cls.made if driver.workflow is workflow), None) or cls(workflow)

    @classmethod
    def latest(cls) -> "Driver":
        if not cls.made:
            sys.exit("error: result() needs snaketune's rules. Add `include: snakefile()` to the Snakefile.")
        return cls.made[-1]

    def _plan(self) -> WorkflowRun:
        settings, dry = self.workflow.config_settings, self.workflow.output_settings.dryrun
        paths, overrides = list(map(Path, settings.configfiles)), dict(settings.config)
        if self.workflow.modifier.skip_configfile:  # a `module` with a `config:`
            filed = {key: value for path in paths or [DEFAULT_CONFIG] for key, value in load_configfile(path).items()}
            overrides |= {key: value for key, value in self.workflow.config.items() if filed.get(key) != value}
        # Whether this run will only look, as for --dag, is not known yet. One that looks needs no lock.
        lock, busy = None, None
        try:
            lock = None if dry else locks.hold_workspace()
        except UserError as error:
            busy = error
        plan = workflows.plan(paths, overrides, lenient=True)
        if lock:
            markers.match(markers.DONE, plan)
        else:
            with suppress(UserError), locks.hold_workspace():
                markers.match(markers.DONE, plan)
        usual = [path.resolve() for path in paths] in ([], [DEFAULT_CONFIG.resolve()]) and overrides.keys() <= {"user"}
        return WorkflowRun(self.workflow, plan, lock, busy, in_dvc=usual)

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(kind.target for kind in graph.kinds().values() if kind.target))

    def of(self, kind: str) -> list[Stage]:
        return [stage for stage in self.stages.values() if stage.kind_name == kind]

    def done(self, stage: Stage) -> str:
        return str(markers.marker_path(markers.DONE, stage.id))

    def all_done(self, *kinds: str) -> list[str]:
        return [self.done(stage) for kind in kinds for stage in self.of(kind)]

    def target(self, name: str = "") -> list[str]:
        """With no name, everything but what is only fetched for others."""
        kinds = graph.kinds().items()
        return self.all_done(*(n for n, kind in kinds if (kind.target == name if name else kind.wanted)))

    def inputs(self, stage: Stage) -> list[Any]:
        """A download that another stage needs must not make a current one look stale."""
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
        if (stage := self.stages.get(stage_id.removeprefix("results/").rstrip("/"))) is None:
            if self.run:
                self.run.broken = not self.run.started
            sys.exit(f"error: result(): there is no stage '{stage_id}'. {nearest(stage_id, self.stages)}")
        return stage

    def folder(self, stage_id: str) -> str:
        """Until the stage is current, Snakemake is sent to the checkpoint that waits for it."""
        stage = self.known(stage_id)
        self.checkpoint.get(stage=stage.id)
        return str(stage.result)

    def reason(self, stage: Stage) -> str:
        verdict = self.run and self.run.plan.verdicts[stage.id]
        reason = verdict and (verdict.reason or "; ".join(verdict.withheld))
        return f"{stage.id}: {reason or 'forced, or an input may change'}".replace("{", "{{").replace("}", "}}")

    def is_local(self, stage: Stage) -> bool:
        return stage.kind.local or stage.remote or bool(self.run and self.run.plan.verdicts[stage.id].withheld)

    def resources(self, stage: Stage) -> dict[str, Any]:
        """Under the names of Snakemake's SLURM plugin. What the config leaves out, the profile's defaults give."""
        asked = stage.resources
        found: dict[str, Any] = {"gpu": stage.gpus, "slurm_partition": asked.partition}
        if stage.gpus:
            found["gpu_model"] = getattr(asked, "gpu_model", None)
            lazy = not self.workflow.output_settings.dryrun
            found = {n: partial(self._if_it_works, stage, each) if lazy and each else each for n, each in found.items()}
        found |= {"cpus_per_task": asked.cpus, "mem_mb": asked.mem_mb, "runtime": asked.runtime}
        found |= {"slurm_account": asked.account, "nodes": int(stage.gpus > 1)}  # or its GPUs may be on several
        # SLURM may send its warning a minute early, which a very short job would get before it can listen.
        if stage.kind.costly and (asked.runtime or 60) > 2:
            found["slurm_extra"] = f"--signal=USR1@{min(WARNING_SECONDS, (asked.runtime or 60) * 15)}"
        return {name: value for name, value in found.items() if value}

    def _if_it_works(self, stage: Stage, value: Any, wildcards: Any) -> Any:
        """Snakemake asks again once a job's inputs are there, and in the job. A result at hand needs no GPU."""
        if stage.id in (self.run.forced if self.run else frozen.Frozen.load().forced):
            return value
        if self.run and not self.run.started:
            return None if self.run.plan.verdicts[stage.id].kept else value
        hashes.read_again()
        with suppress(UserError):  # the job will say it
            return None if store.Shelf().find(stage, runner.identify(self.config, stage)) else value
        return value

    def environment(self, wildcards: Any) -> str | None:
        """Stages run in the driver's own, whatever environments the user's rules have."""
        return sys.prefix if Path(sys.prefix, "conda-meta").is_dir() else None

    @cached_property
    def run_stage(self) -> str:
        return shlex.join([sys.executable, str(workflows.bundled() / "scripts" / "run_stage.py")])

    def start(self) -> None:
        """For a Snakefile that calls it from a hook. Nothing rests on that."""

    finish = start
