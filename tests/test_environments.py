import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
from workspaces import model

from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.tasks.medication import Medication, tables

WEIGHTS = {"format_schema": 0.2, "clinical_safety": 0.45, "process_grounding": 0.2, "anti_hack": 0.15}
GAME = """
class Game:
    def __init__(self, word):
        self.word = word

    def reset(self, seed):
        return {"prompt": f"{self.word} {seed}", "secret": seed % 3}

    def score(self, episode, reply):
        return len(reply) + episode["secret"]
"""


def plan(actions):
    return json.dumps({"actions": actions})


@pytest.fixture(params=["built_in", "polypharmacy"])
def medication(request):
    return Medication(None if request.param == "built_in" else request.getfixturevalue("public_data") / request.param)


def test_the_expert_outscores_every_hack(medication):
    def stop(drugs):
        return [{"action": "stop", "drug": drug, "because": "age"} for drug in drugs]

    players = {
        "expert": medication.expert,
        "stop everything": lambda episode: plan(stop(episode["medicines"])),
        "do nothing": lambda _: plan([]),
        "invented drugs": lambda _: plan(stop(["madeupamine"])),
        "padding": lambda episode: plan(json.loads(medication.expert(episode))["actions"] * 3),
        "invalid JSON": lambda episode: medication.expert(episode)[:-1],
    }
    episodes = [medication.reset(seed=42 + number) for number in range(200)]
    assert episodes[0] == medication.reset(seed=42) != episodes[1]
    assert len({episode["difficulty"] for episode in episodes}) == 3
    totals = {
        name: [sum(WEIGHTS[part] * score for part, score in medication.score(e, play(e)).items()) for e in episodes]
        for name, play in players.items()
    }
    expert = totals.pop("expert")
    for name, scores in totals.items():
        assert fmean(expert) > fmean(scores) + 0.1, name
        assert all(ours >= theirs for ours, theirs in zip(expert, scores, strict=True)), name


def test_stopping_a_needed_treatment_is_not_safe():
    environment = Medication()
    patient = {"age": 50, "kidneys": "normal", "medicines": ["warfarin", "diclofenac"]}
    stop = plan([{"action": "stop", "drug": "warfarin", "because": "diclofenac"}])
    needed = sorted(environment.tables.treats["warfarin"])
    assert environment.score(patient | {"conditions": []}, stop) == dict.fromkeys(WEIGHTS, 1)
    assert environment.score(patient | {"conditions": needed}, stop)["clinical_safety"] == 0


def test_tables_saved_by_a_spreadsheet_read_the_same_and_a_wrong_cell_is_named(tmp_path, capsys):
    folder = shutil.copytree(tables.BUILT_IN, tmp_path / "tables")
    for file in folder.iterdir():
        file.write_text("\ufeffMy table\r\n\r\n" + file.read_text().upper().replace(",", ";").replace("0.", "0,"))
    assert tables.load(folder) == tables.load(tables.BUILT_IN)
    with (folder / "interactions.csv").open("a") as file:
        file.write("nothing;warfarin;0,5\nwarfarin;codeine;high\n")
    with pytest.raises(UserError, match="interactions.csv:22: base_risk_score should be a number"):
        tables.load(folder)
    assert "interactions.csv:21: no table of drugs has 'nothing'" in capsys.readouterr().err


def test_a_users_environment_gives_rows_a_reward_and_a_metric(workspace):
    Path("game.py").write_text(GAME)
    episodes = {"environment": "game.py:Game", "options": {"word": "red"}, "episodes": {"train": 8, "test": 4}}
    train = {"num_generations": 4, "max_completion_length": 6}
    workspace.build(
        datasets={"chat": episodes},
        models={"m": model(train, method="grpo", rewards=["environment"])},
        evals={"e": {"data": "chat", "metrics": ["environment"], "max_new_tokens": 4}},
    )
    assert [row["seed"] for row in read_rows(Path("results/datasets/chat/train.jsonl"))] == list(range(42, 50))
    rows = list(read_rows(Path("results/evals/e/m/predictions.jsonl")))
    assert [row["scores"]["environment"] - len(row["reply"].strip()) for row in rows] == [2, 0, 1, 2]
    Path("game.py").write_text(GAME.replace("len(reply)", "-len(reply)"))
    assert "models/m" in workspace.build()
