"""Real Snakemake, with a Snakefile that knows nothing of stages, behaves as upstream/snakemake.py says."""

import asyncio
import inspect
import json
from types import SimpleNamespace

import pytest
from workspaces import Workspace

from snaketune.upstream import snakemake

SNAKEFILE = """
import atexit, json
from snaketune.upstream import snakemake as upstream

ours, seen = upstream.SnakemakeWorkflow(workflow), {"events": [], "attempts": []}
paths, overrides = ours.config_sources(Path("default.yaml"))
seen["read"] = [[path.name for path in paths], overrides, ours.is_main_process, ours.is_dry_run, ours.is_verbose]

def follow(record):
    event = upstream.event_in(record)
    seen["events"].append(event.name + " all done" * event.is_all_done)
    if event.name == "workflow_started":
        ours.outlive_kills()
        upstream.filter_terminal(lambda record: upstream.event_in(record).rule != "after")
        seen["outputs"], seen["patterns"] = ours.outputs(), ours.rules_with_wildcards()
        seen["rules"] = [ours.can_make("any", "x.txt"), ours.can_make("any", "x"), ours.runs_something("all")]
        seen["rules"] += [ours.writes_into("after", Path("sub")), ours.writes_into("done", Path("sub"))]
    elif event.name == "run_info":
        seen["jobs"] = list(map(sorted, (ours.rules_asked_for(), ours.rules_to_run(), ours.rules_forced())))
        seen["machine"] = [ours.runs_jobs_here, ours.granted("gpu"), ours.granted("tpu"), ours.slurm_executors()]
    elif event.name == "job_error":
        attempt, allowed = ours.attempts(event.rule)
        if [event.rule, attempt, allowed] not in seen["attempts"] and attempt <= 2:
            seen["attempts"].append([event.rule, attempt, allowed])
            if attempt == 2:
                ours.end_retries(event.rule)
        ours.keep_going(True)

upstream.listen(follow)
atexit.register(lambda: Path("seen.json").write_text(json.dumps(seen)))

rule all:
    input: "done", "failed", "sub/after"

rule done:
    output: "done"
    shell: "touch {output}"

rule fails:
    output: "failed"
    priority: 9
    shell: "echo try >> tries; false"

rule after:
    output: "sub/after"
    shell: "find .snakemake -name '*.lock' -path '*locks*' > {output}"

rule any:
    output: "{name}.txt"
    shell: "touch {output}"
"""


@pytest.fixture
def plain(tmp_path):
    (tmp_path / "Snakefile").write_text(SNAKEFILE)
    return Workspace(tmp_path)


def test_a_run_is_seen_and_steered_through_its_events(plain):
    (plain.folder / "done").touch()
    (plain.folder / "given.yaml").write_text("a: 1")
    options = [
        "--retries",
        "5",
        "-R",
        "after",
        "--resources",
        "gpu=2",
        "--config",
        "more=2",
        "--configfile",
        "given.yaml",
    ]
    said = plain.run("snakemake", "--cores", "1", *options, fails=True)
    seen = json.loads((plain.folder / "seen.json").read_text())
    assert seen["read"] == [["given.yaml"], {"more": 2}, True, False, False]
    assert seen["outputs"] == {"done": ["done"], "fails": ["failed"], "after": ["sub/after"], "any": []}
    assert (seen["patterns"], seen["rules"]) == (["any"], [True, False, False, True, False])
    assert seen["jobs"] == [["after", "all", "done", "fails"], ["after", "all", "fails"], ["after"]]
    assert seen["machine"] == [True, 2, None, []]
    assert seen["attempts"] == [["fails", 1, 6], ["fails", 2, 6]]
    assert (plain.folder / "tries").read_text() == "try\n" * 2
    assert (plain.folder / "sub/after").read_text() == ""  # it ran after the failure, and under no lock
    assert ("rule fails" in said, "rule after" in said, "progress all done" in seen["events"]) == (True, False, False)


def test_the_last_event_of_a_run_that_succeeds_says_that_all_is_done(plain):
    plain.run("snakemake", "--cores", "1", "x.txt")
    events = json.loads((plain.folder / "seen.json").read_text())["events"]
    wanted = ["workflow_started", "run_info", "job_started", "progress all done"]
    assert [name for name in events if name in wanted] == wanted


@pytest.mark.unit
def test_the_slurm_plugin_is_told_of_jobs_that_failed_and_asked_about_the_others():
    """tests/backends/test_slurm.py pre-empts a job on a real cluster."""
    from snakemake_executor_plugin_slurm import Executor

    assert inspect.isasyncgenfunction(Executor.check_active_jobs)
    reported, jobs = [], [SimpleNamespace(external_jobid=number) for number in "12"]

    async def all_active(given):
        for job in given:
            yield job

    async def active():
        return [job async for job in executor.check_active_jobs(jobs)]

    executor = SimpleNamespace(run_uuid="run", check_active_jobs=all_active)
    executor.report_job_error = lambda job, msg: reported.append((job, msg))
    snakemake.fail_slurm_jobs(executor, lambda name: iter([("1", f"of {name}")]))
    assert (asyncio.run(active()), reported) == (jobs[1:], [(jobs[0], "of run")])
