"""What a run tells its trackers."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest
import tiny
from transformers import TrainerCallback
from workspaces import model

from snaketune.upstream import trainer_parts

SECRET = "hunter2-hunter2"
LOGGING = f"""
def reward(completion_ids, log_metric, log_extra, **_):
    log_metric("mine", 7)
    log_extra("note", ["{SECRET} it is"] * len(completion_ids))
    return [sum(ids) for ids in completion_ids]
"""


@pytest.fixture
def events(monkeypatch):
    """Each event that a tracker gets, with its step and its logs."""
    found = []

    class Tracker(TrainerCallback):
        def __getattribute__(self, name):
            if not name.startswith("on_"):
                return super().__getattribute__(name)
            return lambda args, state, control, logs=None, **_: found.append((name[3:], state.global_step, logs))

    monkeypatch.setattr(trainer_parts, "trackers", lambda _: [Tracker])
    return found


def test_a_tracker_gets_a_trainers_events_and_training_figures_stay_apart_from_early_stoppings(workspace, events):
    train = {"max_steps": 1, "logging_steps": 1, "save_steps": 1, "skip_memory_metrics": False}
    workspace.config["datasets"]["chat"]["source"] = "pairs.jsonl"
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(24))
    workspace.build(models={"m": model(train, method="orpo", early_stopping=True)})
    step = "step_begin pre_optimizer_step optimizer_step step_end epoch_end log log evaluate save"
    assert [name for name, *_ in events] == f"init_end train_begin epoch_begin {step} log train_end".split()
    trained, measured, summary = (logs for *_, logs in events if logs)
    assert {"loss", "grad_norm", "learning_rate", "rewards/margins"} <= trained.keys()
    assert {name for name in measured if not name.startswith("eval_")} == {"epoch"}
    assert {"eval_loss", "eval_rewards/margins"} <= measured.keys()
    assert {"train_runtime", "train_loss", "train_mem_cpu_peaked_delta"} <= summary.keys()


def test_grpo_logs_its_replies_and_what_a_reward_adds_without_secrets(workspace, events, monkeypatch, capsys):
    tables = []
    tracker = SimpleNamespace(log=tables.append, Table=lambda dataframe: dataframe)
    monkeypatch.setitem(sys.modules, "wandb", tracker)
    monkeypatch.setenv("MY_API_KEY", SECRET)
    Path("mine.py").write_text(LOGGING)
    train = {"max_steps": 1, "num_generations": 4, "max_completion_length": 3, "report_to": "wandb", "save_steps": 1}
    train |= {"log_completions": True, "log_unique_prompts": True, "num_completions_to_print": 1}
    saved, own = [], pandas.DataFrame.to_parquet
    monkeypatch.setattr(
        pandas.DataFrame, "to_parquet", lambda *given: own(*given) or saved.append(pandas.read_parquet(given[1]))
    )
    spec = model(train, method="grpo", rewards=["mine.py:reward"])
    workspace.make("datasets/chat", "tokens/m", "models/m", models={"m": spec})

    logs = next(logs for *_, logs in events if logs)
    assert (logs["mine"], logs["completions/max_length"]) == (7, 3)
    ((table,), (file,)) = [each["completions"] for each in tables], saved
    assert (len(table), len(file), set(file["note"].map(json.loads))) == (2, 8, {"<REDACTED> it is"})
    assert list(table) == ["step", "prompt", "completion", "mine.py:reward", "sum", "note", "advantage"]
    assert json.loads(file["completion"][0])[0]["role"] == "assistant"
    assert "Step 1" in (printed := capsys.readouterr().out) and SECRET not in printed
