from pathlib import Path

import pytest
import scripted
import tiny
from safetensors.torch import load
from weights import distance
from workspaces import crash, model

from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.scoring.metric import TIMED_OUT

HIGH_TOKENS = "def reward(completion_ids, **_):\n    return [sum(ids) / len(ids) / 100 for ids in completion_ids]\n"


def grpo(train=None, code=HIGH_TOKENS, **settings):
    Path("mine.py").write_text(code)
    train = {"num_generations": 4, "max_completion_length": 6} | (train or {})
    return model(train, method="grpo", **{"rewards": ["mine.py:reward"]} | settings)


@pytest.mark.slow
def test_it_continues_a_hub_adapter_and_raises_a_users_reward_on_held_out_rows(workspace, local_hub):
    local_hub.commit("models/me/tiny", {path.name: path.read_bytes() for path in Path("base").iterdir()})
    workspace.build(
        models={"sft": model(base="me/tiny", lora={})},
        releases={"r": {"model": "sft", "adapter": True, "hub": "me/adapter"}},
    )
    with pytest.raises(UserError, match="Add `lora:`"):
        workspace.build(models={"m": grpo(base="me/tiny", quantize="nf4")}, releases={})
    assert "models/m" in workspace.build(models={"m": grpo(base="me/adapter", quantize="nf4")})
    rewards = ["mine.py:reward", {"name": "length", "weight": 0}]
    workspace.build(
        models={"m": grpo({"max_steps": 40, "learning_rate": 0.01, "beta": 0.001}, base="me/adapter", rewards=rewards)},
        evals={"e": {"data": "chat", "metrics": ["mine.py:reward"], "max_new_tokens": 6}},
        releases={"r": {"model": "m"}},
    )
    assert load(workspace.weights("m")).keys() == load(workspace.weights("sft")).keys()
    assert workspace.read("models/m/adapter_config.json")["base_model_name_or_path"] == "me/tiny"
    change = workspace.read("evals/e/m/summary.json")["changes"]["mine.py:reward"]
    assert change["low"] > 0
    curves = workspace.read("models/m/training.json")["curves"]
    assert {len(curves[name]) for name in ("reward mine.py:reward", "reward length", "flat groups")} == {40}
    assert "Sample replies" in Path("results/report.html").read_text()


@pytest.mark.parametrize("settings", [{}, {"lora": {"lora_dropout": 0.1}, "quantize": "nf4"}], ids=["full", "qlora"])
def test_a_resumed_run_ends_with_the_bytes_of_an_unbroken_one(workspace, at_step, settings):
    spec = grpo({"max_steps": 6, "save_steps": 2, "beta": 0.1, "bf16": True}, **settings)
    workspace.build(models={"whole": spec})
    at_step(6, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"whole": spec, "broken": spec})
    workspace.build()
    whole, broken = (workspace.read(f"models/{name}/training.json") for name in ("whole", "broken"))
    assert (broken["resumed_from_step"], broken["curves"]) == (4, whole["curves"])
    assert workspace.weights("whole") == workspace.weights("broken")


def test_sharing_changes_neither_the_replies_nor_what_is_learnt(workspace):
    train = {"optim": "sgd", "learning_rate": 0.05, "top_k": 50, "temperature": 0.8, "repetition_penalty": 1.2}
    workspace.build(models={"tree": grpo(train), "plain": grpo(train, share_prefixes=False)})
    tree, plain = (workspace.read(f"models/{name}/training.json") for name in ("tree", "plain"))
    assert tree["curves"] == plain["curves"]
    assert distance(workspace, "tree", "plain") < 1e-6


@pytest.mark.slow
def test_a_reward_model_is_a_dependency_and_a_tiny_phi_trains_in_nf4(workspace):
    tiny.save(Path("phi"), "phi", template=None, eos="<|endoftext|>", eos_token_id=0)
    tiny.write_rows(Path("chat.jsonl"), tiny.pairs())
    qlora = {"base": "phi", "quantize": "nf4", "lora": {}}
    models = {"m": grpo(rewards=["judge"], **qlora), "judge": model(method="reward", **qlora)}
    done = workspace.build(models=models, evals={"e": {"data": "chat", "metrics": ["judge"], "max_new_tokens": 4}})
    assert done.index("models/judge") < done.index("models/m")
    moved = {
        name.split(".")[-3] for name, value in load(workspace.weights("m")).items() if "_B" in name and value.any()
    }
    assert moved == {"q_proj", "k_proj", "v_proj", "dense", "fc1", "fc2"}
    models["judge"]["train"]["max_steps"] = 5
    assert "models/m" in workspace.build()


@pytest.mark.parametrize("score", ["0.1", "None"])
def test_no_signal_from_the_start_is_an_error(workspace, score):
    spec = grpo({"max_steps": 1000}, f"def reward(completions, **_):\n    return [{score}] * len(completions)\n")
    with pytest.raises(UserError, match="no signal: in all 32 groups"):
        workspace.build(models={"m": spec})
    assert not Path("results/models").exists()


def test_a_run_that_converges_to_flat_groups_is_no_error(workspace):
    code = "def reward(completion_ids, trainer_state, **_):\n"
    code += "    return [ids[0] * (trainer_state.global_step < 1) for ids in completion_ids]\n"
    workspace.build(models={"m": grpo(code=code, reward_sum={"min": 0.5, "max": 300})})
    curves = workspace.read("models/m/training.json")["curves"]
    assert (curves["flat groups"], curves["reward"][1:]) == ([0, 1, 1, 1], [0.5] * 3)
    assert max(curves["clipped replies"]) > 0.5


def test_a_reward_gets_every_column_and_is_named_with_the_row_that_breaks_it(workspace):
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": f"red {n}", "level": {"n": n}} for n in range(1, 9)])
    workspace.config["datasets"]["chat"]["split"] = {"test": 0}
    code = "def reward(prompts, completions, completion_ids, level, **_):\n"
    code += "    return [ids[0] / (each['n'] - 5) for ids, each in zip(completion_ids, level)]\n"
    with pytest.raises(UserError, match="chat.jsonl:5: mine.py:reward raised ZeroDivisionError at mine.py:2"):
        workspace.build(models={"m": grpo(code=code)})


def test_a_reward_of_nan_stops_training_and_so_does_an_option_that_it_lacks(workspace):
    code = "def reward(completions, scale=1):\n    return [float('nan')] * len(completions)\n"
    with pytest.raises(UserError, match=r"chat.jsonl:\d+: mine.py:reward returned NaN"):
        workspace.build(models={"m": grpo(code=code)})
    with pytest.raises(UserError, match="no option 'scael'.*'scale'"):
        workspace.build(models={"m": grpo(code=code, rewards=[{"name": "mine.py:reward", "options": {"scael": 2}}])})


def test_a_prompt_over_the_limit_is_counted(workspace):
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": "red " * n} for n in (1, 2, 3, 99)])
    workspace.config["datasets"]["chat"]["split"] = {"test": 0}
    workspace.build(models={"m": grpo({"max_prompt_length": 40}, max_too_long=0.25)})
    assert workspace.read("tokens/m/summary.json")["train"]["too_long"] == 1
    assert "chat.jsonl:4" in str(list(read_rows(Path("results/tokens/m/left_out.jsonl"))))


def scores_of(body, replies, timeout=30):
    Path("mine.py").write_text(
        f"import os, re\ndef f(completions, **_):\n    texts = [c[0]['content'] for c in completions]\n    {body}\n"
    )
    return scripted.scores(scripted.replies(*replies), "mine.py:f", timeout)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return texts", "rows:1: mine.py:f returned '1'"),
        ("return [1.0 for text in texts if text != 'nan']", "rows:2: mine.py:f returned the wrong length"),
        ("return [1.0]", "rows:1 and the 2 replies after it: mine.py:f returned the wrong length: 1 scores for 3"),
        ("return 1.0", "not a list"),
        ("return [os._exit(1) if text == '3' else 0 for text in texts]", "rows:3: mine.py:f ended its process"),
    ],
)
def test_a_faulty_reward_is_named_with_its_row(workspace, body, words):
    with pytest.raises(UserError, match=words):
        scores_of(body, ["1", "nan", "3"])


def test_a_reward_that_hangs_in_c_code_is_cut_off_and_named(workspace, capsys):
    body = "return [bool(re.fullmatch('(a+)+', text)) for text in texts]"
    assert scores_of(body, ["aa", "a" * 99 + "b", "b"], timeout=1) == [1, TIMED_OUT, 0]
    assert "rows:2: mine.py:f took longer" in capsys.readouterr().err
