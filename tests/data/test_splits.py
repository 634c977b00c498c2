"""A row's side follows its input, no held-out input is trained on, and rows that were split before stay put."""

import json
import random
import shutil
import tarfile
from pathlib import Path

import pytest
import tiny
from earlier_releases import copy_of_stored
from raw_data import of_rows
from workspaces import Workspace, model

from snaketune import workflow
from snaketune.backends.hf_jobs import bundle
from snaketune.build import runner
from snaketune.build.migrations import split_records
from snaketune.config import lockfile
from snaketune.config.datasets import Dataset
from snaketune.data import prepare, splits
from snaketune.data.rows import held_out_splits, read_rows
from snaketune.errors import UserError
from snaketune.workflow import end_of_run

SHARES = {"test": 0.3, "validation": 0.2}
TEAMS = ("billing", "cards", "loans")


def tickets(count, teams=TEAMS):
    return [{"id": n, "prompt": f"ticket {n}", "completion": teams[n % 3], "code": n} for n in range(count)]


def sides(folder):
    """The side of each row, by its id."""
    names = ("train", *held_out_splits(Path(folder)))
    return {row["id"]: side for side in names for row in read_rows(Path(folder, f"{side}.jsonl"))}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()


def talk(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


SHAPES = {
    "completion": lambda asked, reply: {"prompt": asked, "completion": reply},
    "turns": lambda asked, reply: {"messages": talk(asked, reply, "and then?", reply + "!")},
    "pair": lambda asked, reply: {"prompt": asked, "chosen": reply, "rejected": "not " + reply},
    "labelled": lambda asked, reply: {"prompt": asked, "completion": reply, "label": reply < "m"},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_mending_replies_tidying_and_adding_rows_moves_no_row(scratch, shape):
    draw, made = random.Random(shape), SHAPES[shape]
    of_rows([{"id": n} | made(f"ticket {n}", draw.choice(tiny.WORDS)) for n in range(90)], split=SHARES)
    before = sides("out")
    rows = [{"id": n} | made(f"Ticket  {n} ", draw.choice(tiny.WORDS)) for n in draw.sample(range(120), 120)]
    of_rows(rows, split=SHARES, system="Be brief.")
    assert (len(set(before.values())), before.items() - sides("out").items()) == (3, set())


def test_whatever_the_model_is_given_tells_inputs_apart():
    tool = [{"type": "function", "function": {"name": "f"}}]
    episode = {"messages": talk("a", "b"), "episode": {}, "environment": {"name": "game"}}
    rows = [
        {"messages": talk("a", "b")},
        {"messages": talk("a", "b"), "tools": tool},
        {"messages": [{"role": "system", "content": "s"}, *talk("a", "b")]},
        *({"prompt": talk("a", said, "c"), "chosen": [], "rejected": []} for said in "xy"),
        *({"prompt": talk("a"), "secret": secret} for secret in "xy"),
        *(episode | {"seed": seed} for seed in (1, 2)),
        {"text": "a"},
    ]
    assert len(set(map(splits.input_digest, rows))) == len(rows)


@pytest.mark.parametrize(
    ("split", "left"), [({}, [0, 1, 3]), ({"drop_leaks": True}, [0, 1]), ({"drop_leaks": False}, [0, 1, 2, 3])]
)
def test_training_rows_with_a_held_out_input_are_removed_and_counted(scratch, split, left):
    rows = tickets(4)
    tiny.write_rows(Path("a.jsonl"), [*rows[:3], rows[3] | {"tools": [{"name": "f"}]}])
    tiny.write_rows(Path("b.jsonl"), [row | {"completion": "other"} for row in rows[2:]])
    dataset = Dataset.model_validate({"source": {"train": "a.jsonl", "test": "b.jsonl"}, "split": split})
    summary = prepare.prepare("d", dataset, 42, None, Path("out"))
    assert [row["id"] for row in read_rows(Path("out/train.jsonl"))] == left
    assert (summary["train"], summary.get("leaks_removed", 0)) == (len(left), 4 - len(left))
    assert split or "(first: b.jsonl:2 and a.jsonl:4)" in prepare.describe(summary)[1]


def test_rows_that_share_one_input_are_refused_with_the_setting_that_splits_them(scratch):
    poems = [{"id": n, "prompt": "Write a poem.", "completion": f"poem {n}"} for n in range(40)]
    with pytest.raises(UserError, match=r"40 of 40 rows have the same input.*`split: \{by: row\}`"):
        of_rows(poems, split={})
    with pytest.raises(UserError, match=r"hardly any would be left.*drop_leaks: false"):
        of_rows(poems, split={"group_by": "id", "test": 0.3})
    train, test, _ = of_rows(poems, split={"by": "row", "test": 0.3})
    assert (len(train) + len(test), bool(train and test)) == (40, True)


def test_a_fault_that_every_row_has_takes_one_line(scratch):
    with pytest.raises(UserError) as error:
        of_rows([{"prompt": "", "completion": "a"}, *({"prompt": f"{n}", "completion": ""} for n in range(50))])
    assert str(error.value).splitlines()[1:3] == [
        "  rows.jsonl:1: prompt: the prompt is empty",
        "  rows.jsonl:2: completion: the reply is empty, and likewise in 49 more rows",
    ]


RIVALS = [{"id": 1000 + n, "prompt": f"ticket {n}", "completion": "disputed", "code": -1} for n in range(30)]
"""They repeat an input with another reply, so earlier releases put some inputs on both sides."""


def conversations(count, tool):
    """All open alike."""
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": tool, "arguments": {}}}]}
    return [{"id": n, "messages": [*talk("hi", "hello", f"find order {n}"), call]} for n in range(count)]


def retries():
    """Agents that act differently on the same words."""
    rows = [row for tool in ("search", "find", "look_up") for row in conversations(12, tool)]
    return [row | {"id": n} for n, row in enumerate(rows)]


def split_datasets(space, release):
    tiny.write_rows(space.folder / "a.jsonl", tickets(120) + RIVALS)
    first = {"source": "a.jsonl", "split": {"test": 0.3}}
    if release != "7debe3f":
        first |= {"split": SHARES | {"drop_leaks": False}, "system": "Route it."}
    flipped = {"source": "a.jsonl", "columns": {"prompt": "prompt", "completion": "code"}, "split": {"test": 0.3}}
    tiny.write_rows(space.folder / "agent.jsonl", conversations(40, "search"))
    agent = {"source": "agent.jsonl", "builder": "next_action", "split": {"test": 0.3}}
    tiny.write_rows(space.folder / "retries.jsonl", retries())
    tried = {
        name: {"source": "retries.jsonl", "builder": name, "options": {"last_messages": 1}, "split": first["split"]}
        for name in ("next_action", "verifier")
    }
    space.write(datasets={"a": first, "b": flipped, "agent": agent} | tried)


@pytest.fixture(params=["7debe3f", "23f886b"])
def upgraded(request, tmp_path_factory, tmp_path, monkeypatch):
    """A workspace whose datasets that release has built."""
    space = copy_of_stored(request.param, split_datasets, tmp_path_factory, tmp_path / "ws")
    monkeypatch.chdir(space.folder)
    return space


def clean_up(file="a.jsonl"):
    """Renames a label, and adds rows at both ends."""
    rows = tickets(160, ("invoices", *TEAMS[1:]))
    tiny.write_rows(
        Path(file), rows[140:] + rows[:120] + [row | {"completion": "open"} for row in RIVALS] + rows[120:140]
    )


def test_the_upgrade_leaves_datasets_current_and_a_clean_up_moves_no_row(upgraded):
    assert not [stage for stage in workflow.plan().stale if stage.kind_name == "datasets"]
    before = {name: sides(f"results/datasets/{name}") for name in "ab"}
    held_out = {n % 1000 for n, side in before["b"].items() if side == "test"}
    leaks = {n for n, side in before["b"].items() if side == "train" and n % 1000 in held_out}
    upgraded.config["datasets"]["a"] |= {
        "system": "Route this ticket.",
        "split": upgraded.config["datasets"]["a"]["split"] | {"drop_leaks": False},
    }
    clean_up()
    upgraded.make("datasets/a", "datasets/b")
    after = {name: sides(f"results/datasets/{name}") for name in "ab"}
    assert (len(after["a"]), before["a"].items() - after["a"].items()) == (190, set())
    assert leaks and before["b"].items() - after["b"].items() == {(n, "train") for n in leaks}
    assert (leaks & after["b"].keys(), upgraded.read("datasets/b/summary.json")["leaks_removed"]) == (set(), len(leaks))


def test_mending_an_agents_actions_moves_no_conversation(upgraded):
    before = sides("results/datasets/agent")
    for count, tool in ((60, "find"), (80, "look_up")):
        tiny.write_rows(Path("agent.jsonl"), conversations(count, tool))
        upgraded.make("datasets/agent")
        after = sides("results/datasets/agent")
        assert (len(after), set(before.values()), before.items() - after.items()) == (count, {"train", "test"}, set())
        before = after


@pytest.mark.parametrize("name", ["next_action", "verifier"])
def test_forcing_an_agents_dataset_gives_the_same_rows(upgraded, name):
    files = [Path("results/datasets", name, f"{side}.jsonl") for side in ("train", "test")]
    before = [file.read_bytes() for file in files]
    upgraded.config["datasets"][name]["split"]["drop_leaks"] = False
    upgraded.write()
    force(name)
    assert all(before) and [file.read_bytes() for file in files] == before
    assert upgraded.read(f"datasets/{name}/stamp.json")["version"] >= split_records.BY_INPUT_SINCE


def force(name):
    plan = workflow.plan()
    runner.run(plan.config, plan.stages[f"datasets/{name}"], force=True)


def as_clone(space, evidence):
    """Leaves what git would have: a model's record or dvc.lock, and no result."""
    space.config["models"] = {"m": {"base": "some/base", "data": {"a": 0.5, "b": 0.5}}}
    if evidence == "dvc.lock":
        Path("dvc.lock").write_text(json.dumps({"stages": {"datasets_a": {}, "datasets_b": {}}}))
    else:
        lockfile.write("models", "m", "0" * 32)
        space.run("sh", "-c", "git init -q && git add snaketune.lock && git commit -qm trained")
    shutil.move("results", "remote")
    shutil.rmtree(".snaketune")


@pytest.mark.parametrize("evidence", ["snaketune.lock", "dvc.lock"])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_clone_does_not_prepare_an_earlier_releases_dataset_unasked(upgraded, evidence, has_run):
    before = sides("results/datasets/b")
    if has_run:
        end_of_run.commit(workflow.plan())
    as_clone(upgraded, evidence)
    with pytest.raises(UserError, match="`dvc pull`.*`snaketune run --force datasets/a`"):
        upgraded.make("datasets/a")
    force("a")
    with pytest.raises(UserError, match="`dvc pull`"):
        upgraded.make("datasets/b")
    shutil.move("remote/datasets/b", "results/datasets/b")
    upgraded.make("datasets/b")
    assert sides("results/datasets/b") == before


@pytest.mark.parametrize("evidence", ["snaketune.lock", "dvc.lock"])
def test_a_clone_prepares_this_releases_datasets_and_new_ones(scratch, evidence):
    Path("config").mkdir()
    tiny.write_rows(Path("a.jsonl"), tickets(60))
    (space := Workspace(Path.cwd())).make("datasets/a", datasets={"a": {"source": "a.jsonl"}})
    before = sides("results/datasets/a")
    as_clone(space, evidence)
    space.make("datasets/a", "datasets/b", datasets={name: {"source": "a.jsonl"} for name in "ab"})
    assert sides("results/datasets/a") == sides("results/datasets/b") == before


def test_a_job_has_the_record_and_needs_neither_the_results_nor_the_names(upgraded, tmp_path, monkeypatch):
    before = sides("results/datasets/b")
    bundle.write(workflow.plan(), tmp_path / "job.tar.gz")
    with tarfile.open(tmp_path / "job.tar.gz") as archive:
        for member in (each for each in archive if not each.name.startswith(".runtime")):
            (tmp_path / "job" / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "job" / member.name).write_bytes(archive.extractfile(member).read())
    monkeypatch.chdir(tmp_path / "job")
    clean_up("moved.jsonl")
    renamed = upgraded.config["datasets"]["b"] | {"source": "moved.jsonl", "split": {"test": 0.3, "drop_leaks": False}}
    (job := Workspace(tmp_path / "job")).make("datasets/c", datasets={"c": renamed})
    assert not before.items() - sides("results/datasets/c").items()
    shutil.rmtree("snaketune.splits")
    with pytest.raises(UserError, match="snaketune.splits/.*: is missing, and without it test rows would move"):
        job.make("datasets/c", datasets={"c": renamed | {"deduplicate": False}})


def test_a_changed_share_moves_rows_one_way_and_a_new_seed_splits_anew(upgraded):
    def held_out(**split):
        upgraded.config["datasets"]["b"]["split"] = split
        upgraded.make("datasets/b")
        return {n for n, side in sides("results/datasets/b").items() if side == "test"}

    before = {n for n, side in sides("results/datasets/b").items() if side == "test"}
    assert set() < held_out(test=0.1) < before < held_out(test=0.5)
    assert held_out(test=0.3, validation=0.2) == before
    anew = held_out(test=0.3, seed=7)
    rows = tickets(120) + RIVALS
    drawn = {
        row["id"]
        for row in rows
        if splits.point_of(splits.input_digest({"messages": talk(row["prompt"], "x")}), 7) < 0.3 * 2**64
    }
    assert anew == drawn != before


def test_keeping_leaks_or_not_makes_a_dataset_stale(workspace):
    workspace.make("datasets/chat")
    workspace.config["datasets"]["chat"]["split"]["drop_leaks"] = False
    workspace.write()
    assert "split.drop_leaks" in workflow.plan().verdicts["datasets/chat"].reason


def test_a_copy_of_an_earlier_release_is_checked_for_leaks_as_a_rival(workspace):
    trained = {"m": model({"max_steps": 1}, lora={"r": 2})}
    workspace.build(models=trained, releases={"v1": {"model": "m"}})
    shutil.copytree("results/releases/v1", "production")
    Path("production/stamp.json").unlink()
    before = {json.dumps(row) for row in read_rows(Path("results/datasets/chat/train.jsonl"))}
    workspace.config["datasets"]["chat"]["split"]["seed"] = 1
    gate = {"eval": "e", "metric": "loss", "max_regression": 9, "against": "production"}
    workspace.build(
        evals={"e": {"data": "chat", "metrics": ["loss"]}}, releases={"v1": {"model": "m", "require": [gate]}}
    )
    test = list(read_rows(Path("results/datasets/chat/test.jsonl")))
    leaked = sum(json.dumps(row) in before for row in test)
    (rival,) = (folder.name for folder in Path("results/evals/e").iterdir() if folder.name != "m")
    said = f"leak: the model trained on {leaked} of the {len(test)} test prompts (an earlier result of dataset chat)"
    assert leaked and said in workspace.read(f"evals/e/{rival}/summary.json")["warnings"]
    assert not [each for each in workspace.read("evals/e/m/summary.json")["warnings"] if "leak" in each]
