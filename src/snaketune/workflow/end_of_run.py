"""The end of a run: DVC gets the results, and the user gets before and after."""

from collections.abc import Container

from snaketune.backends.dvc import dvc_file
from snaketune.backends.dvc.commit import commit_results
from snaketune.build import dvc_cache, dvc_lock, graph, store
from snaketune.build.migrations import prepared_datasets, split_records
from snaketune.build.plan import Plan
from snaketune.errors import UserError
from snaketune.terminal import first_few


def commit(plan: Plan) -> None:
    """Bring the files that git tracks up to date, and hand the results to DVC if any is new."""
    split_records.save()
    prepared_datasets.note(plan.config)
    dvc_cache.drop_altered()
    if dvc_lock.in_use() and (dvc_file.refresh(plan) or store.UNCOMMITTED.exists()):
        commit_results(plan)


def summary(plan: Plan) -> str:
    """Return what the user is shown after a run: scores, gates, notices, and where the results lie."""
    findings, paths = [], []
    for name, kind in graph.kinds().items():
        if stages := [s for s in plan.stages.values() if s.kind_name == name and plan.verdicts[s.id].current]:
            findings += kind.summary(stages)
            paths += [f"{name.capitalize() + ':':10}{first_few([str(s.result) for s in stages])}"] * kind.listed
    notices = (f"notice: {notice}" for notice in plan.notices + dvc_file.notices())
    return "\n".join(["", *findings, *notices, *paths, ""]).replace("\n\n\n", "\n\n")


def require_released(plan: Plan, among: Container[str] | None = None) -> None:
    """Fail the run if a gate withheld one of the stages that it was asked for, or a GGUF file of one."""
    withheld = [stage for stage in plan.withheld if among is None or stage.id in among]
    if errors := [stage.kind.refusal(plan.config, stage) for stage in withheld] + withheld_files(plan, among):
        raise UserError("\nerror: ".join(errors))


def withheld_files(plan: Plan, among: Container[str] | None = None) -> list[str]:
    """Return an error for each file that a current stage was made without."""
    made = (s for s in plan.stages.values() if plan.verdicts[s.id].current and (among is None or s.id in among))
    return [error for stage in made for error in stage.kind.withheld_files(plan.config, stage)]
