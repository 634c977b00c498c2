"""`min_length` and `shuffle: false`."""

from pathlib import Path

import pytest
import tiny
from transformers import AutoTokenizer
from workspaces import model

from snaketune import workflow
from snaketune.errors import UserError
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows


def trained_numbers(workspace, **spec):
    """The number that opens each row's question, in the order of training."""
    workspace.make(*(f"datasets/{name}" for name in workspace.config["datasets"]), "tokens/m", models={"m": spec})
    folder = Path("results/tokens/m")
    schedule = Schedule(TokenRows(folder, "train"), workflow.plan().config.models["m"], 0)
    decode = AutoTokenizer.from_pretrained(folder / "tokenizer").decode
    texts = (decode(each.ids) for step in range(schedule.steps) for each in schedule.sequences_of(step))
    return [int(text.partition("user\n")[2].split()[0]) for text in texts]


def test_unshuffled_rows_come_in_the_sources_order_each_epoch(workspace):
    for name, rows in {"simple": tiny.rows(40)[:20], "hard": tiny.rows(40)[20:]}.items():
        workspace.config["datasets"][name] = {"source": str(tiny.write_rows(Path(f"{name}.jsonl"), rows))}
    spec = {"base": "base", "data": ["simple", "hard"], "train": {"num_train_epochs": 2}}
    shuffled, in_order = (trained_numbers(workspace, **spec, shuffle=shuffle) for shuffle in (True, False))
    assert in_order == 2 * sorted(set(shuffled)) != shuffled
    workspace.write(models={"m": spec | {"data": ["hard", "simple"], "shuffle": False}})
    assert not workflow.plan().verdicts["tokens/m"].kept and "tokens/m" in [each.id for each in workflow.plan().stale]


def test_short_rows_are_left_out_and_counted(workspace, capsys):
    rows = [{"prompt": f"{n} {'yes ' * 40 * (n % 2)}", "completion": "yes"} for n in range(10)]
    workspace.config["datasets"]["chat"] = {"source": str(tiny.write_rows(Path("a.jsonl"), rows)), "split": {"test": 0}}
    assert set(trained_numbers(workspace, **model(min_length=40))) == {1, 3, 5, 7, 9}
    assert "5 train rows left out as shorter than `min_length`" in "".join(capsys.readouterr())
    assert Path("results/tokens/m/left_out.jsonl").read_text().count("a.jsonl:") == 5
    with pytest.raises(UserError, match="(?s)min_length.*No row of 'chat' is left"):
        trained_numbers(workspace, **model(min_length=400))


def test_the_card_says_that_short_rows_were_left_out(workspace):
    workspace.build(models={"m": model({"max_steps": 1}, min_length=2)}, releases={"r": {"model": "m"}})
    assert "min_length: 2" in Path("results/releases/r/README.md").read_text()


def test_replayed_rows_are_kept_however_short(workspace):
    long = [{"prompt": f"{100 + n} {'yes ' * 200}", "completion": "yes"} for n in range(8)]
    workspace.config["datasets"]["long"] = {"source": str(tiny.write_rows(Path("a.jsonl"), long)), "split": {"test": 0}}
    spec = model({"max_steps": 2}, data="long", replay={"chat": 0.5}, min_length=150)
    assert len(set(trained_numbers(workspace, **spec))) == 16


def test_what_mixes_rows_is_refused_without_a_shuffle(workspace):
    workspace.write(models={"m": model(shuffle=False, group_size=2)})
    with pytest.raises(UserError, match="shuffle: `group_size`, `replay` and weights"):
        workflow.plan()
