"""`snaketune audit`: the rows that were spoilt come first, with their lines."""

import json
import random
from pathlib import Path

import pytest
import tiny
from workspaces import model

from snaketune.audit import losses
from snaketune.cli import main
from snaketune.data.rows import read_rows

WORDS = {"billing": ["invoice", "charge", "refund"], "parcel": ["courier", "box", "late"], "repair": ["broken", "leak"]}


def tickets(teams_a_row=1):
    draw = random.Random(0)
    chosen = [sorted(draw.sample(list(WORDS), draw.randint(1, teams_a_row))) for _ in range(90)]
    return [
        {
            "prompt": " ".join([f"no {number}:", *(word for team in teams for word in draw.sample(WORDS[team], 2))]),
            "completion": teams if teams_a_row > 1 else teams[0],
        }
        for number, teams in enumerate(chosen)
    ]


@pytest.fixture
def audit(workspace, capsys):
    def run(rows, *options, **settings):
        tiny.write_rows(Path("rows.jsonl"), rows)
        workspace.write(datasets={"d": {"source": "rows.jsonl"} | settings})
        capsys.readouterr()
        assert main(["audit", "d", *(options or ["--json"])]) == 0
        said = capsys.readouterr().out
        return said if options and "--json" not in options else json.loads(said)

    return run


@pytest.mark.parametrize("settings", [{}, {"output": "labels"}])
def test_wrong_labels_of_every_split_are_found_with_the_right_one(audit, settings):
    rows, right = tickets(), {}
    for line in (3, 17, 30, 41, 66, 80):
        right[line] = rows[line - 1]["completion"]
        rows[line - 1]["completion"] = next(team for team in WORDS if team != right[line])
    found = audit(rows, split={"test": 0.5}, **settings)
    assert {each["line"]: each["suggested"] for each in found[:6]} == right
    assert ({each["split"] for each in found}, {each["file"] for each in found}) == ({"train", "test"}, {"rows.jsonl"})
    assert [each["probability"] for each in found] == sorted(each["probability"] for each in found)
    assert audit(tickets(), **settings) == []


def test_of_several_labels_a_wrong_and_a_missing_one_are_found(audit):
    rows = tickets(2)
    rows += [{"prompt": "invoice refund courier late", "completion": ["billing"]}]
    rows += [{"prompt": "broken leak", "completion": ["billing", "repair"]}]
    suggested = {each["line"]: each["suggested"] for each in audit(rows, output={"several": True})}
    assert (suggested[91], suggested[92], len(suggested) < 10) == (["billing", "parcel"], ["repair"], True)


def test_one_prompt_with_different_replies_is_found_in_free_text(audit):
    rows = [{"prompt": f"say {n}", "completion": f"it is {n}"} for n in range(8)]
    rows += [{"prompt": "Say 2", "completion": "it is 2"}, {"prompt": "say  2", "completion": "no\x1b[2J"}]
    found = audit(rows)
    assert [(each["line"], each["conflicts_with"]) for each in found] == [
        (10, ["rows.jsonl:3"]),
        (3, ["rows.jsonl:10"]),
        (9, ["rows.jsonl:10"]),
    ]
    assert "suggested" not in found[0]
    said = audit(rows, "-n", "1")
    assert "rows.jsonl:10 (train): the same prompt has a different reply at rows.jsonl:3" in said
    assert "no\\x1b[2J" in said and "and 2 more" in said
    assert audit(rows, split={"by": "row"}) == []


def test_a_row_that_two_checks_find_has_one_entry(audit):
    rows = tickets()
    found = audit([*rows, rows[0] | {"completion": "repair" if rows[0]["completion"] != "repair" else "parcel"}])
    assert [(each["line"], each["checks"]) for each in found] == [(91, ["label", "conflict"]), (1, ["conflict"])]


def test_losses_are_those_of_an_eval_once_the_model_is_current(workspace, audit, monkeypatch):
    monkeypatch.setattr(losses, "AT_ONCE", 7)
    rows = [{"prompt": f"say {n}", "completion": f"it is {n} " * (1 + n % 3)} for n in range(60)]
    split = {"test": 0.5}
    workspace.write(models={"m": model(data="d")}, evals={"e": {"data": "d"}})
    assert audit(rows, split=split) == []
    workspace.build()
    found = audit(rows, split=split)
    lines = read_rows(Path("results/evals/e/m/predictions.jsonl"))
    scored = sorted((each | each["scores"] for each in lines), key=lambda each: -each["loss"])
    held_out = [each for each in found if each["split"] == "test"]
    assert [f"rows.jsonl:{each['line']}" for each in held_out] == [each["place"] for each in scored[:2]]
    assert [each["loss"] for each in held_out] == pytest.approx([each["loss"] for each in scored[:2]], rel=1e-2)
    assert len(found) > len(held_out)
    assert audit(rows, "--json", "--no-loss", split=split) == audit(rows[1:], split=split) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["chta"], "no dataset 'chta'. Did you mean 'chat'"), (["chat", "--model", "m"], "models/m is not current")],
)
def test_a_wrong_argument_is_named(workspace, capsys, arguments, message):
    workspace.write(models={"m": model()})
    assert main(["audit", *arguments]) == 1
    assert message in capsys.readouterr().err
