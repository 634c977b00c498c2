"""The Hub's permissions, limits and layouts, met by the real Hub client on a local server."""

import json
import time
from pathlib import Path

import pytest
import yaml
from hub_server import NARROW_TOKEN, READ_TOKEN, TOKEN
from huggingface_hub import constants, hf_hub_download

from snaketune.build import graph, stamps
from snaketune.build.keys import Identity
from snaketune.config.hub import hub_dataset, hub_model
from snaketune.config.releases import Hub
from snaketune.data.sources import hub as hub_data
from snaketune.errors import UserError
from snaketune.hub import pins
from snaketune.release import push as pushing

OUT, TINY = "models/me/out", hub_model("them/tiny")
SMALL = {"config.json": b"{}", "tokenizer.json": b"{ }"}
INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}).encode()
SHARDS = {"model.safetensors.index.json": INDEX, "model-1.safetensors": b"1", "model-2.safetensors": b"2"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pauses(local_hub, monkeypatch):
    """The seconds that were waited. They pass at once, and end the server's windows."""
    waited = []
    monkeypatch.setattr(time, "sleep", lambda seconds: (waited.append(seconds), local_hub.windows.clear()))
    return waited


def push():
    graph.kinds()
    Path("release").mkdir(exist_ok=True)
    Path("release/model.safetensors").write_bytes(b"weights" * 100)
    stamps.write(Path("release"), 1, Identity())
    pushing.push("r", Hub(repo="me/out"), Path("release"), Path("pushed"))


@pytest.mark.parametrize(("token", "repo"), [(READ_TOKEN, "me/out"), (TOKEN, "them/out")])
def test_a_repo_that_exists_and_can_only_be_read_fails_the_check(local_hub, monkeypatch, token, repo):
    local_hub.commit(f"models/{repo}", {})
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=r"releases.r.hub: .*\(403\).* a token that may write"):
        pushing.require_access("r", Hub(repo=repo))


@pytest.mark.parametrize(("limit", "most", "seconds"), [("commits", 128, 3600), ("api", 1000, 300)])
def test_a_push_waits_as_long_as_the_hub_asks(local_hub, pauses, limit, most, seconds):
    local_hub.windows[limit] = time.monotonic(), most
    push()
    assert (pauses, local_hub.messages) == ([pytest.approx(seconds, abs=30)], ["Release r"])


def test_a_push_does_not_wait_for_a_day_or_for_space(local_hub, pauses):
    local_hub.limits["commits"] = (0, 86400)
    with pytest.raises(UserError, match="retry this action in 86400 seconds"):
        push()
    local_hub.limits["commits"], local_hub.quota = (128, 3600), 100
    with pytest.raises(UserError, match="storage limit reached.*Free some of your storage"):
        push()
    assert not pauses


def test_a_failed_xet_upload_is_tried_again_unless_it_was_refused(local_hub, pauses, monkeypatch):
    import hf_xet
    from huggingface_hub.utils import _xet

    impatient = hf_xet.XetConfig().with_config({"client.retry_max_attempts": 0})
    monkeypatch.setattr(_xet, "get_xet_session", lambda: hf_xet.XetSession(impatient))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    local_hub.failures = {"xet-write-token": [403]}
    with pytest.raises(UserError, match="403 Forbidden.*a token that may write"):
        push()
    local_hub.failures = {"xet-write-token": [503, 429]}
    push()
    assert (pauses, "model.safetensors" in local_hub.files(OUT), local_hub.blobs) == ([1, 2], True, {})


@pytest.mark.parametrize(
    ("token", "accepted", "words"),
    [(NARROW_TOKEN, True, "your fine-grained token"), (TOKEN, False, "Accept its terms"), ("", True, "hf auth login")],
)
def test_a_gated_model_names_the_true_cause(local_hub, monkeypatch, token, accepted, words):
    local_hub.commit("models/them/tiny", SMALL | SHARDS, private=False)
    local_hub.gated["models/them/tiny"] = accepted
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", "no token")
    with pytest.raises(UserError, match=f"it is gated.*{words}") as caught:
        pins.model_folder(TINY)
    assert "network" not in str(caught.value)


def test_a_pin_waits_for_the_limit_on_requests(local_hub, pauses):
    commit, local_hub.windows["api"] = local_hub.commit("models/them/tiny", SMALL), (time.monotonic(), 1000)
    assert (pins.commit_of(TINY), len(pauses)) == (commit, 1)


@pytest.mark.parametrize(("cached", "lacking"), [(0, "its weights"), (2, "model-2.safetensors")])
def test_an_offline_fetch_of_half_a_model_is_refused_and_forgotten(local_hub, monkeypatch, cached, lacking):
    local_hub.commit("models/them/tiny", SMALL | SHARDS)
    for name in [*SMALL, *list(SHARDS)[:cached]]:
        hf_hub_download(TINY.repo, name)
    with monkeypatch.context() as offline, pytest.raises(UserError, match=f"lacks {lacking}.*HF_HUB_OFFLINE"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        pins.model_folder(TINY)
    assert {path.name for path in pins.model_folder(TINY).iterdir()} == {*SMALL, *SHARDS}


def test_a_stored_listing_without_weights_is_fetched_anew(local_hub):
    commit = local_hub.commit("models/them/tiny", SMALL | SHARDS)
    pins.model_folder(TINY)
    (listing,) = Path(".snaketune/hub").iterdir()
    listing.write_text(json.dumps({"model": {"config.json": hf_hub_download(TINY.repo, "config.json")}}))
    assert pins.downloaded(TINY, commit) is None


def dataset(hub, names, **config):
    card = yaml.safe_dump({"configs": [{"config_name": "default", **config}]})
    hub.commit("datasets/them/rows", dict.fromkeys(names, b"{}") | {"README.md": f"---\n{card}---\n".encode()})


def splits(part=""):
    return {
        split: list(files) for split, files in hub_data.download(hub_dataset(f"hf://datasets/them/rows{part}")).items()
    }


FILES = ("en/train.jsonl", "en/test.jsonl", "de/train.jsonl", "train.jsonl", "test.jsonl")
APART = {"train": ["en/train.jsonl"], "test": ["en/test.jsonl"]}


@pytest.mark.parametrize("more", [{}, {"data_files": [{"split": each, "path": f"{each}.jsonl"} for each in APART]}])
def test_a_cards_folder_keeps_its_splits(local_hub, more):
    dataset(local_hub, FILES, data_dir="en", **more)
    assert (splits(), splits("/train")) == (APART, {"train": APART["train"]})


def test_a_stored_listing_that_trained_on_a_folders_test_files_is_split_anew(local_hub):
    dataset(local_hub, FILES, data_dir="en")
    splits()
    (listing,) = Path(".snaketune/hub").iterdir()
    stored = json.loads(listing.read_text())
    listing.write_text(json.dumps({"train": stored["test"] | stored["train"]}))
    local_hub.requests.clear()
    assert (splits(), local_hub.requests) == (APART, [])


@pytest.mark.parametrize(
    ("names", "config", "words"),
    [
        (["rows.py", "dataset_infos.json"], {}, "a loading script, rows.py.*them/rows@refs/convert/parquet"),
        (FILES, {"data_dir": "fr"}, "lists files that it lacks"),
        (FILES, {"data_dir": "../en"}, "outside it"),
    ],
)
def test_a_dataset_that_cannot_be_read_says_why(local_hub, names, config, words):
    dataset(local_hub, names, **config)
    with pytest.raises(UserError, match=words):
        splits()


def test_a_mirror_that_lists_no_commit_serves_a_pin_only_while_its_branch_stands_there(workspace, local_hub):
    files = {path.name: path.read_bytes() for path in Path("base").iterdir()}
    local_hub.commit("models/me/tiny", files)
    local_hub.failures[f"/revision/{pins.commit_of(hub_model('me/tiny'))}"] = [404] * 9
    assert pins.base_folder("me/tiny", weights=False).is_dir()
    local_hub.commit("models/me/tiny", files | {"other.json": b"{}"})
    with pytest.raises(UserError, match="404"):
        pins.base_folder("me/tiny")
