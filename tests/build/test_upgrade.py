"""What earlier releases stored opens whole: nothing retrains, checkpoints resume, and paid replies are kept."""

import io
import itertools
import os
import random
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import tiny
import yaml
from chat_server import ChatServer, ending, last_word
from dvc_workspaces import commit
from earlier_releases import HALF, code_of, copy_of_stored
from templates import CASES, FOLDER, TOOLS
from workspaces import model

from snaketune import workflow
from snaketune.backends.dvc import dvc_file
from snaketune.backends.hf_jobs.mirror import Mirror
from snaketune.build import dvc_lock, runner, store
from snaketune.build.migrations import format_1
from snaketune.cli import main
from snaketune.cli.show import harmless
from snaketune.config import lockfile
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.training import checkpoints
from snaketune.workflow import end_of_run

FIRST, SECOND, LAST_OF_FORMAT_1 = "7debe3f", "23f886b", "19ae27f"
slow = pytest.mark.slow
every_release = pytest.mark.parametrize(
    "release", [FIRST, SECOND, pytest.param(LAST_OF_FORMAT_1, marks=slow)], indirect=True
)
since_second = pytest.mark.parametrize("release", [SECOND, pytest.param(LAST_OF_FORMAT_1, marks=slow)], indirect=True)
CODE = """
def reward(completions, **_):
    return [len(each[0]['content']) for each in completions]

def rows(row, **options):
    return row
"""
RUN = {"max_steps": 4, "save_steps": 2}
SAMPLING = {"num_generations": 4, "max_completion_length": 4}
OPTIONS = {"notes": "notes/*.txt", "labels": {"b": 1, "a": 2}}


def every_method(space, release):
    """Sets up a whole and a half-trained model of each method, and all that the earlier keys left out."""
    space.fill()
    (space.folder / "mine.py").write_text(CODE)
    (space.folder / "notes").mkdir()
    (space.folder / "notes/1.txt").write_text("one")
    tiny.save(space.folder / "thinker", template=(FOLDER / "qwen3.jinja").read_text(), max_position_embeddings=2048)
    rows = [{"messages": CASES["reasoning"]}, {"messages": CASES["tool calls"], "tools": TOOLS}]
    tiny.write_rows(space.folder / "agent.jsonl", rows)
    tiny.write_rows(space.folder / "pairs.jsonl", tiny.pairs(32))
    space.config["datasets"] |= {
        "agent": {"source": "agent.jsonl", "split": {"test": 0}},
        "pairs": {"source": "pairs.jsonl", "split": {"test": 0}},
        "built": {"source": "chat.jsonl", "builder": "mine.py:rows", "options": OPTIONS},
    }
    rewards = ["reward", {"name": "mine.py:reward", "options": OPTIONS}]
    methods = {
        "sft": model(RUN),
        **{method: model(RUN, method=method, data="pairs") for method in ("reward", "dpo", "kto")},
        "grpo": model(RUN | SAMPLING, method="grpo", rewards=rewards),
    }
    methods["bare"] = model(lora={"r": 4}) | {"train": {"num_train_epochs": 1, "save_steps": 2, "bf16": False}}
    if release != FIRST:
        methods |= {
            "orpo": model(RUN, method="orpo", data="pairs"),
            "distill": model(RUN, method="distill", teacher="sft"),
        }
        add_endpoints_and_books(space, methods)
    earlier = {"reward": methods["reward"], "grpo": methods["grpo"] | {"train": methods["grpo"]["train"] | {"seed": 1}}}
    before = {"datasets": {name: space.config["datasets"][name] for name in ("chat", "pairs")}, "models": earlier}
    (space.folder / "config/before.yaml").write_text(yaml.safe_dump(before, sort_keys=False))
    others = {
        "lora": model(lora={}),
        "child": model({"max_steps": 1}, parent="grpo"),
        "agent": model({"max_steps": 1, "per_device_train_batch_size": 2}, base="thinker", data="agent"),
    }
    halves = {f"{name}-half": each | {"train": each["train"] | HALF} for name, each in methods.items()}
    scored = {"data": "chat", "models": ["sft", "lora"], "metrics": ["loss", "exact_match", "mine.py:reward"]}
    space.write(
        models=space.config["models"] | methods | others | halves,
        evals=space.config.get("evals", {}) | {"e": scored | {"max_new_tokens": 8}},
        releases={"r": {"model": "lora", "require": [{"eval": "e", "metric": "loss", "max_regression": 0}]}},
    )


def add_endpoints_and_books(space, methods):
    """Of the rows that the endpoint writes, three are broken in ways that its release took for whole replies."""
    server = space.servers.enter_context(ChatServer())
    broken = iter(["", ending("paused", "half"), ending("stop", "<think>Hm")])

    def answer(request):
        if request["model"] == "judge":
            return f"Score: {1 + len(server.requests) % 5}"
        return next(broken, last_word(request)) if "seed" in request else last_word(request)

    server.answer = answer
    tiny.write_rows(space.folder / "words.jsonl", [{"prompt": f"say w{n}", "completion": f"w{n}"} for n in range(16)])
    texts = [" ".join(random.Random(seed).choices(tiny.WORDS, k=100)) for seed in range(4)]
    tiny.write_rows(space.folder / "books.jsonl", [{"text": text} for text in texts])
    space.config["datasets"] |= {
        "words": {"source": "words.jsonl", "split": {"test": 0.25}},
        "made": {"generate": {"model": "api", "prompts": "words"}},
        "books": {"source": "books.jsonl", "split": {"test": 0}},
    }
    windows = {"max_length": 32, "max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 1}
    methods["text"] = model(RUN | windows, data="books")
    space.config |= {
        "models": {
            "api": server.model(),
            "rater": server.model(model="judge"),
            "taught": model({"max_steps": 1}, data="made"),
            "judged": model(SAMPLING | {"max_steps": 1}, method="grpo", data="words", rewards=["j"]),
        },
        "judges": {"j": {"model": "rater", "rubric": "Good?"}},
        "evals": {"asked": {"data": "words", "models": ["api"], "metrics": ["length"]}},
    }


@pytest.fixture
def release(request):
    return getattr(request, "param", FIRST)


@pytest.fixture
def upgraded(release, tmp_path_factory, tmp_path, monkeypatch):
    space = copy_of_stored(release, every_method, tmp_path_factory, tmp_path / "ws")
    monkeypatch.chdir(space.folder)
    return space


def halves(space):
    return [name for name in space.config["models"] if name.endswith("-half")]


def without_halves(space):
    return space.write(
        models={name: each for name, each in space.config["models"].items() if name not in halves(space)}
    )


def to_do():
    """The stages with a stamp that would work, or might."""
    plan = workflow.plan()
    return {stage.id for stage in plan.stale if stage.kind.version and not plan.verdicts[stage.id].kept}


def stored_bytes(*folders):
    files = (file for folder in folders for file in (Path(folder), *Path(folder).rglob("*")) if file.is_file())
    return {file: file.read_bytes() for file in files if not file.name.startswith(".")}


@every_release
def test_nothing_is_done_again_and_every_methods_checkpoint_resumes(upgraded):
    before, unfinished = stored_bytes("results"), {f"models/{name}" for name in halves(upgraded)}
    assert {stage.id for stage in workflow.plan().stale} - {"gates", "report"} == unfinished
    assert main(["gc", "--delete"]) == 0
    assert set(upgraded.build()) - {"gates", "report"} == unfinished
    for name in halves(upgraded):
        half, whole = (upgraded.read(f"models/{each}/training.json") for each in (name, name.removesuffix("-half")))
        assert (name, half["resumed_from_step"], half["loss"]) == (name, 2, pytest.approx(whole["loss"], abs=1e-4))
    before.pop(Path("results/gates.json"), None)
    assert (before.items() - stored_bytes("results").items(), workflow.plan().stale) == (set(), [])
    upgraded.config["models"]["bare-half"]["train"] |= {"learning_rate": 2e-5, "warmup_steps": 0}
    assert upgraded.write() and not to_do()


def test_a_model_of_trls_defaults_stays_current_with_the_lines_that_keep_them_and_without(upgraded):
    bare = without_halves(upgraded).config["models"]["bare"]
    assert "trained with TRL's defaults, and still current: " in "".join(workflow.plan().notices)
    bare["train"]["num_train_epochs"] = 2
    assert upgraded.write() and workflow.plan().verdicts["models/bare"].reason == "train.num_train_epochs 1 -> 2"
    bare["train"] |= {"num_train_epochs": 1, "learning_rate": 2e-5}
    assert upgraded.write() and not to_do()
    bare["train"] |= {"warmup_steps": 0, "per_device_train_batch_size": 8}
    bare["lora"]["lora_alpha"] = 8
    assert upgraded.write() and not to_do()
    assert "models/bare" not in "".join(workflow.plan().notices)
    bare["lora"]["lora_alpha"] = 32
    assert upgraded.write() and to_do() == {"models/bare"}


@pytest.mark.parametrize(
    ("release", "engine"),
    [
        (FIRST, "its copy of the rules"),
        (SECOND, "dvc"),
        *(pytest.param(*case, marks=slow) for case in [(FIRST, "dvc"), (SECOND, "its copy of the rules")]),
        *(pytest.param(release, "snakemake", marks=slow) for release in (FIRST, SECOND)),
    ],
    indirect=["release"],
)
def test_its_own_snakefile_and_dvc_file_still_work(upgraded, release, engine, tmp_path_factory):
    upgraded.run("dvc", "init", "--no-scm")
    if engine == "dvc":
        upgraded.run("dvc", "commit", "--force", "--with-deps", "models_child")
        outputs = {name: each["outs"] for name, each in dvc_lock.stages().items() if name != "plan"}
        said = upgraded.run("dvc", "repro", "models_child", TEST_KEY="unused")
        assert ("running:" in said, "Stage 'models_child' didn't change" in said) == (False, True), said
        assert outputs == {name: each["outs"] for name, each in dvc_lock.stages().items() if name != "plan"}
        return
    if engine == "its copy of the rules":
        shutil.copyfile(code_of(release, tmp_path_factory) / "Snakefile", "Snakefile")
        shutil.copytree(code_of(release, tmp_path_factory) / "rules", "rules")
    said = without_halves(upgraded).snakemake()
    assert ("running:" in said, "releases_r" in Path("dvc.lock").read_text()) == (False, True)
    assert ("chat.jsonl" in Path("dvc.yaml").read_text(), Path("results/report.html").exists()) == (True, True)


@since_second
def test_the_rules_that_it_shipped_plan_the_same_work(upgraded, release, tmp_path_factory):
    said = upgraded.snakemake("-n", "--snakefile", str(code_of(release, tmp_path_factory) / "Snakefile"))
    assert {line.split()[0] for line in said.splitlines() if line.startswith("train_")} == {
        f"train_{name}" for name in halves(upgraded)
    }


@every_release
def test_what_was_displaced_renamed_or_moved_is_found(upgraded):
    without_halves(upgraded)
    assert to_do() == set()
    models, weights = upgraded.config["models"], upgraded.weights("grpo")
    earlier = models["grpo"] | {"train": models["grpo"]["train"] | {"seed": 1}}
    upgraded.write(models=models | {"grpo": earlier})
    assert to_do() == {"models/child"}
    upgraded.make("models/grpo")
    assert upgraded.weights("grpo") != weights
    Path("chat.jsonl").rename("rows.jsonl")
    upgraded.write(models=models | {"grpo": models["grpo"] | {"rewards": models["grpo"]["rewards"][::-1]}})
    file = Path("config/config.yaml")
    file.write_text(file.read_text().replace("chat.jsonl", "rows.jsonl").replace("sft", "whole"))
    assert to_do() == set()


@every_release
@pytest.mark.parametrize("change", ["a file that a glob reaches", "an order"])
def test_what_its_key_left_out_makes_it_stale_and_is_not_resumed(upgraded, change):
    before = to_do()
    if change == "an order":
        reordered = OPTIONS | {"labels": {"a": 2, "b": 1}}
        upgraded.config["datasets"]["built"]["options"] = reordered
        upgraded.config["models"]["grpo"]["rewards"][1]["options"] = reordered
        upgraded.write()
    else:
        Path("notes/1.txt").write_text("two")
    assert to_do() - before == {"datasets/built", "models/grpo", "models/child"}
    reason = "the order of options.labels changed" if change == "an order" else "the files of notes/*.txt changed"
    assert workflow.plan().verdicts["datasets/built"].reason == reason


@since_second
def test_what_was_stale_before_the_upgrade_stays_stale_and_starts_anew(upgraded):
    Path("notes/1.txt").write_text("two")
    assert {"datasets/built", "models/grpo"} <= to_do()
    upgraded.make("models/grpo-half")
    assert upgraded.read("models/grpo-half/training.json")["resumed_from_step"] == 0


def test_what_the_second_release_noted_of_a_stamp_of_the_first_still_counts(upgraded, tmp_path_factory):
    source = str(code_of(SECOND, tmp_path_factory) / "src")
    upgraded.run(sys.executable, "-c", "from snaketune import workflow; workflow.plan()", PYTHONPATH=source)
    Path("notes/1.txt").write_text("two")
    assert {"datasets/built", "models/grpo"} <= to_do()


@every_release
def test_a_model_that_its_lock_records_is_not_trained_again_unasked(upgraded):
    upgraded.run("sh", "-c", "git init -q && git add snaketune.lock && git commit -qm trained")
    for has_run in (False, True):
        if has_run:
            upgraded.make("models/grpo")
        shutil.move("results/models/grpo", "remote")
        with pytest.raises(UserError, match="git records this model as trained.*`dvc pull`"):
            upgraded.make("models/grpo")
        shutil.move("remote", "results/models/grpo")


@slow
@every_release
def test_a_clone_pulls_its_results_and_a_lost_model_comes_out_of_the_cache(upgraded, tmp_path, monkeypatch):
    Path(".gitignore").write_text("/results/\n/logs/\n/.snaketune/\n/.snakemake/\n")
    upgraded.run("sh", "-c", f"git init -q && dvc init -q && dvc remote add -q -d store {tmp_path}/store")
    lock, weights = lockfile.RECORD.read_text(), without_halves(upgraded).build() and upgraded.weights("grpo")
    end_of_run.commit(workflow.plan())
    lockfile.RECORD.write_text(lock)
    commit(upgraded)
    upgraded.run("sh", "-c", "dvc push && git clone -q . ../clone && cd ../clone && dvc pull")
    monkeypatch.chdir(folder := tmp_path / "clone")
    upgraded.folder = folder
    assert to_do() == set()
    shutil.rmtree("results/models/grpo")
    assert (set(upgraded.build()) - {"gates", "report"}, upgraded.weights("grpo")) == (set(), weights)


def test_a_checkpoint_that_a_job_sent_under_its_old_key_resumes_under_a_new_name(upgraded, local_hub):
    (mirror := Mirror("me/job")).create()
    stage, identity = (plan := workflow.plan()).stages["models/grpo-half"], plan.verdicts["models/grpo-half"].identity
    (folder,) = (store.WORK / stage.id).iterdir()
    mirror.put_checkpoint(stage, checkpoints.newest(folder), None)
    shutil.rmtree(store.WORK)
    mirror.get_checkpoints(stage, identity)
    assert folder.exists() and folder.name != identity.key
    upgraded.config["models"]["renamed"] = upgraded.config["models"].pop("grpo-half")
    upgraded.write()
    upgraded.make(*(name for name in workflow.plan().stages if "renamed" in name))
    assert upgraded.read("models/renamed/training.json")["resumed_from_step"] == 2


def test_a_workspace_that_cannot_be_written_is_judged_alike(upgraded):
    format_1.NOTES.write_text("so that nothing can be written there, even by root")
    assert to_do() == {f"models/{name}" for name in halves(upgraded)}


def migrate():
    """Takes every step that writes, and stops where training would go on."""

    def stop(*_):
        raise InterruptedError

    end_of_run.commit(plan := workflow.plan())
    runner.run(plan.config, plan.stages["models/grpo"])
    with suppress(InterruptedError, UserError):  # two processes may want the stage at once
        runner.run(plan.config, plan.stages["models/grpo-half"], stop)


def migrating(killed_at=None):
    """Starts a process that migrates. Every write ends in a rename, and it dies before the one of that number."""
    if child := os.fork():
        return child
    renames = itertools.count()
    sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == killed_at and os._exit(9))
    try:
        migrate()
        os._exit(0)
    finally:
        os._exit(1)


def exit_status(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_migration_can_be_killed_at_each_write_or_run_twice_at_once(upgraded, tmp_path):
    written = [format_1.NOTES, store.WORK, lockfile.RECORD, Path("snaketune.splits")]
    wanted = {name: upgraded.config["models"][name] for name in ("reward", "grpo", "grpo-half")}
    upgraded.write(models=wanted, evals={}, releases={})
    shutil.copytree(store.WORK / "models/grpo-half", tmp_path / "work")
    lock = lockfile.RECORD.read_text()

    def start_over():
        for folder in filter(Path.is_dir, written):
            shutil.rmtree(folder)
        shutil.copytree(tmp_path / "work", store.WORK / "models/grpo-half")
        lockfile.RECORD.write_text(lock)

    start_over()
    migrate()
    unbroken = stored_bytes(*written)
    assert all(stored_bytes(each) for each in written)
    for write in itertools.count():
        start_over()
        if (status := exit_status(migrating(killed_at=write))) == 0:
            break
        assert len(lockfile.read("prepared")) in (0, len(upgraded.config["datasets"]))  # a clone goes by it
        migrate()
        assert (write, status, stored_bytes(*written) == unbroken) == (write, 9, True)
    assert write > 8
    start_over()
    assert [exit_status(child) for child in [migrating(), migrating()]] == [0, 0]
    assert stored_bytes(*written) == unbroken


def test_an_earlier_release_refuses_todays_stamps_plainly(workspace, tmp_path_factory):
    workspace.make("datasets/chat")
    source = str(code_of(SECOND, tmp_path_factory) / "src")
    said = workspace.run(sys.executable, "-m", "snaketune", "gc", fails=True, PYTHONPATH=source)
    assert "stamp.json: written by a newer snaketune (format 2). Upgrade snaketune." in said


@pytest.mark.parametrize("release", [SECOND], indirect=True)
def test_its_results_belong_to_the_first_server_and_its_whole_replies_are_not_paid_again(upgraded, server):
    def stale(**endpoints):
        upgraded.write(models=upgraded.config["models"] | endpoints)
        return to_do()

    without_halves(upgraded)
    assert "endpoints" not in lockfile.RECORD.read_text()
    with ChatServer() as other:
        assert not stale(api=server.model(), rater=server.model(model="judge"))
        assert stale(rater=other.model(model="judge")) == {"models/judged"}
        assert stale(rater=server.model(model="another judge")) == {"models/judged"}
        assert stale(rater=server.model(model="judge"), api=other.model()) >= {"datasets/made", "evals/asked/api"}
        assert not stale(api=server.model(id="a"), rater=server.model(model="judge", id="b"))
        assert not stale(api=other.model(id="a"), rater=other.model(model="judge", id="b"))
        upgraded.config["datasets"]["made"]["generate"]["max_new_tokens"] = 999
        upgraded.make("datasets/made")
    rows = list(read_rows(Path("results/datasets/made/train.jsonl")))
    assert (len(other.requests), len(rows), server.requests) == (3, 14, [])


@pytest.mark.parametrize("release", [SECOND], indirect=True)
def test_results_that_are_worth_making_again_get_a_notice(upgraded):
    notices = "\n".join(workflow.plan().notices)
    assert "snaketune run --force datasets/" in notices
    assert "too few steps. To train on a row for each window: snaketune run --force tokens/text" in notices
    assert "with no training: snaketune run --force releases/r" in notices
    runner.run((plan := workflow.plan()).config, plan.stages["releases/r"], force=True)
    assert upgraded.read("releases/r/generation_config.json")["do_sample"] is False
    assert "releases/r" not in "\n".join(workflow.plan().notices)


def test_dvc_sees_that_a_stored_score_of_labels_must_be_made_again(workspace, tmp_path_factory):
    evals = {metric: {"data": "chat", "metrics": [metric]} for metric in ("label_accuracy", "loss")}
    workspace.write(models={"m": {"base": "base"}}, evals=evals)
    code = "from snaketune import workflow\nfrom snaketune.stages import dvc_file\n"
    code += "dvc_file.write_fingerprints(workflow.plan())"
    workspace.run(sys.executable, "-c", code, PYTHONPATH=str(code_of(FIRST, tmp_path_factory) / "src"))
    before = {file: file.read_text() for file in dvc_file.FINGERPRINTS.glob("*/*/*.txt")}
    dvc_file.write_fingerprints(workflow.plan())
    changed = sorted(file.parts[-3:-1] for file, text in before.items() if file.read_text() != text)
    assert changed == [("baselines", "label_accuracy"), ("evals", "label_accuracy")]


def test_a_gate_reads_no_score_that_lacks_trivial(upgraded):
    upgraded.config["releases"]["r"]["require"] = [{"eval": "e", "metric": "exact_match", "min": 0}]
    assert sorted(without_halves(upgraded).build()) == ["evals/e/lora", "gates", "report"]
    assert upgraded.read("gates.json")["r"]["gates"][-1]["of"] == "trivial"


def test_rows_tokens_and_scores_that_are_made_again_are_the_same(upgraded):
    plan = without_halves(upgraded) and workflow.plan()
    before = {name: upgraded.read(f"evals/e/{name}/metrics.json") for name in ("sft", "lora")}
    for kinds in (("datasets", "tokens"), ("baselines", "evals")):
        assert to_do() == set()
        for stage in (stage for stage in plan.stages.values() if stage.kind_name in kinds):
            runner.run(plan.config, stage, force=True)
    assert [notice for notice in workflow.plan().notices if not re.search("releases/r|TRL", notice)] == []
    for name, metrics in before.items():
        after = upgraded.read(f"evals/e/{name}/metrics.json")
        for metric, figures in metrics.items():
            assert {key: after[metric][key] for key in figures} == pytest.approx(figures, abs=1e-4)


@pytest.mark.parametrize("name", ["sft", "lora"])
def test_a_stored_model_chats_as_it_was_evaluated(upgraded, monkeypatch, capsys, name):
    made = next(read_rows(Path(f"results/evals/e/{name}/predictions.jsonl")))
    system, asked = (message["content"] for message in made["prompt"])
    monkeypatch.setattr("sys.stdin", io.StringIO(asked))
    assert main(["chat", name, "--system", system, "--max-new-tokens", "8"]) == 0
    assert letters(capsys.readouterr().out) == letters(made["reply"])


def letters(text):
    """Without what `chat` leaves out or writes as an escape."""
    for token in tiny.SPECIAL:
        text = text.replace(token, "")
    return harmless(text.strip())
