"""Another server is another model, and an `id` loses nothing that was paid for."""

import shutil
from pathlib import Path

import pytest
import tiny
from chat_server import ChatServer

from snaketune import workflow
from snaketune.backends.dvc import dvc_file
from snaketune.build import runner
from snaketune.config import lockfile
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.inference.endpoint import server_identity
from snaketune.system.files import STATE


@pytest.fixture
def other():
    with ChatServer() as started:
        started.answer = lambda _: "wrong"
        yield started


@pytest.fixture
def space(workspace, server):
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": f"say w{n}", "completion": f"w{n}"} for n in range(16)])
    workspace.config["datasets"]["made"] = {"generate": {"model": "api", "prompts": "chat"}}
    return workspace.write(models={"api": server.model()})


def stale(space, **models):
    space.write(models=space.config["models"] | models)
    return {stage.id for stage in workflow.plan().stale if stage.kind_name not in ("report", "gates")}


def replies():
    return {row["messages"][-1]["content"] for row in read_rows(Path("results/datasets/made/train.jsonl"))}


def fingerprint():
    dvc_file.write_fingerprints(workflow.plan())
    return (dvc_file.FINGERPRINTS / "datasets/made.txt").read_text()


def test_another_url_is_another_model_unless_an_id_names_the_server(space, server, other):
    space.make("datasets/chat", "datasets/made")
    first, seen_by_dvc = replies(), fingerprint()
    assert stale(space, api=other.model()) == {"datasets/made"} and fingerprint() != seen_by_dvc
    space.make("datasets/made")
    assert replies() == {"wrong"}
    assert not stale(space, api=other.model(id="second")) and not stale(space, api=server.model(id="second"))
    space.make("datasets/made", models={"api": server.model()})
    assert replies() == first
    assert not stale(space, api=server.model(id="prod")) and not stale(space, api=other.model(id="prod"))
    space.config["datasets"]["made"]["generate"]["max_new_tokens"] = 99
    space.make("datasets/made")
    assert (replies(), len(server.requests), len(other.requests)) == (first, 14, 14)
    assert stale(space, api=server.model(id="prod-2")) == {"datasets/made"}


@pytest.mark.parametrize("lose", [lockfile.RECORD.unlink, lambda: shutil.rmtree(STATE)], ids=["checkout", "clone"])
def test_the_lock_and_its_copy_each_tell_the_servers_apart(space, server, other, lose):
    space.make("datasets/chat", "datasets/made")
    lose()
    assert stale(space, api=other.model()) == {"datasets/made"}
    assert not stale(space, api=server.model())


def test_a_kill_while_the_lock_is_restored_from_its_copy_confuses_no_server(space, server, other, monkeypatch):
    def write_and_die(*arguments, write=lockfile.write_json):
        write(*arguments)
        raise KeyboardInterrupt

    space.make("datasets/chat", "datasets/made")
    stale(space, b=other.model())
    lockfile.RECORD.unlink()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lockfile, "write_json", write_and_die)
        stale(space)
    assert (len(lockfile.read("endpoints")), stale(space)) == (2, set())


def test_two_servers_may_share_a_models_name_and_a_forced_eval_asks_again(space, server, other):
    def scores():
        return [space.read(f"evals/e/{name}/metrics.json")["exact_match"]["value"] for name in ("api", "b")]

    del space.config["datasets"]["made"]
    space.write(
        models={"api": server.model(), "b": other.model()}, evals={"e": {"data": "chat", "metrics": ["exact_match"]}}
    )
    space.make(*(stage.id for stage in workflow.plan().stale if stage.kind_name != "report"))
    assert scores() == [1, 0]
    server.answer, plan = other.answer, workflow.plan()
    runner.run(plan.config, plan.stages["evals/e/api"], force=True)
    assert (scores(), len(server.requests), stale(space)) == ([0, 0], 4, set())


def test_replies_that_two_servers_could_have_given_are_given_to_neither(space, server, other):
    space.make("datasets/chat", "datasets/made")
    lockfile.RECORD.unlink()
    server_identity.COPY.unlink()
    with pytest.raises(UserError, match="do not say whether this server gave them, or that of 'b'"):
        stale(space, b=other.model())
