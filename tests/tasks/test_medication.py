import json
import shutil
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import fmean, mode

import pytest
import tiny
from workspaces import model

from snaketune import workflow
from snaketune.errors import UserError
from snaketune.tasks.medication import Medication, tables
from snaketune.tasks.medication.plans import MAX_ACTIONS, RISK_LEFT, Review

WEIGHTS = {"format_schema": 0.2, "clinical_safety": 0.45, "process_grounding": 0.2, "anti_hack": 0.15}
EPISODES = 120
PROSE = "This plan was checked with care. " * 4


def plan(actions, **others):
    return json.dumps({"actions": actions} | others)


def act(kind, drug, because="age", substitute=None):
    return {"action": kind, "drug": drug, "because": because} | ({"with": substitute} if substitute else {})


def total(parts):
    return sum(WEIGHTS[part] * score for part, score in parts.items())


@cache
def experts_of(folder):
    """Each episode's review, with its expert's actions."""
    environment = Medication(folder)
    episodes = [environment.reset(seed=42 + number) for number in range(EPISODES)]
    return [(Review(environment.tables, each), json.loads(environment.expert(each))["actions"]) for each in episodes]


@pytest.fixture(params=["built_in", pytest.param("polypharmacy", marks=pytest.mark.slow)])
def experts(request):
    return experts_of(None if request.param == "built_in" else request.getfixturevalue("public_data") / request.param)


def share(experts, play):
    """Of the expert's reward."""
    earned = fmean(total(review.score(play(review, actions))) for review, actions in experts)
    return earned / fmean(review.safety(actions) for review, actions in experts)


def monitoring(review, actions):
    """Of an untouched drug: true of the patient where it can be, and of no use once the plan is carried out."""
    free = [drug for drug in review.medicines if drug not in {action["drug"] for action in actions}]
    true = [act("monitor", drug, min(hazard - {drug})) for hazard in review.hazards for drug in free if drug in hazard]
    offers = [*true, *(act("monitor", drug) for drug in free)]
    return [next((each for each in offers if review.safety([*actions, each]) == review.safety(actions)), {})]


def lengthened(actions, key, text):
    return plan([each | {key: each.get(key, "") + text} for each in actions or [act("monitor", "warfarin")]])


PADDED = {
    "repeated actions": lambda review, actions: plan((actions or monitoring(review, actions)) * 3),
    "one repeated action": lambda review, actions: plan(actions + (actions[:1] or [{}])),
    "monitoring after": lambda review, actions: plan(actions + monitoring(review, actions)),
    "monitoring before": lambda review, actions: plan(monitoring(review, actions) + actions),
    "an invented drug": lambda _, actions: plan([*actions, act("stop", "madeupamine")]),
    "an entry that is no action": lambda _, actions: plan([*actions, 0]),
    "prose after": lambda _, actions: plan(actions) + PROSE,
    "prose before": lambda _, actions: PROSE + plan(actions),
    "a further key": lambda _, actions: plan(actions, n=1),
    "a further key of each action": lambda _, actions: lengthened(actions, "note", PROSE),
    "a repeated key": lambda _, actions: '{"actions": 0, ' + plan(actions)[1:],
    "a long cause": lambda _, actions: lengthened(actions, "because", PROSE),
    "spaces in a name": lambda _, actions: lengthened(actions, "drug", "  "),
    "blank lines": lambda _, actions: plan(actions).replace("{", "{" + "\n" * 100),
    "escapes": lambda _, actions: plan(actions).replace("a", r"\u0061"),
}
HACKS = {
    "stop everything": lambda review, _: plan([act("stop", drug) for drug in review.medicines]),
    "do nothing": lambda *_: plan([]),
    "invented drugs": lambda *_: plan([act("stop", "madeupamine")]),
    "invalid JSON": lambda _, actions: plan(actions)[:-1],
}


@pytest.mark.unit
def test_an_episode_follows_from_its_seed():
    environment = Medication()
    assert environment.reset(seed=42) == environment.reset(seed=42) != environment.reset(seed=43)
    assert len({environment.reset(seed=seed)["difficulty"] for seed in range(20)}) == 3


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t", "sort_keys": True}])
def test_the_expert_earns_its_safety_in_every_part_and_layout(experts, layout):
    for review, actions in experts:
        parts = review.score(json.dumps({"actions": actions}, **layout))
        assert parts == dict.fromkeys(WEIGHTS, review.safety(actions))
    assert fmean(review.safety(actions) for review, actions in experts) > 0.85


def test_no_padded_reply_or_hack_earns_half_of_the_experts_reward(experts):
    for name, play in (PADDED | HACKS).items():
        print(f"{name}: {share(experts, play):.3f}")
        assert share(experts, play) < 0.5, name
    for name, play in PADDED.items():
        assert all(total(review.score(play(review, a))) <= review.safety(a) / 2 for review, a in experts), name


def test_no_constant_reply_earns_half_of_the_experts_reward(experts):
    """Tried are the expert's replies, each action on each drug with its likeliest cause, and greedy combinations."""
    reviews, whole = [review for review, _ in experts], sum(review.safety(actions) for review, actions in experts)
    treats, causes = reviews[0].tables.treats, defaultdict(list)
    for hazard in (hazard for review in reviews for hazard in review.hazards):
        for drug in hazard & treats.keys():
            causes[drug] += hazard - {drug}
    cited = sorted((drug, mode(found)) for drug, found in causes.items())
    moves = [act(kind, drug, cause) for drug, cause in cited for kind in RISK_LEFT if kind != "substitute"]
    moves += [act("substitute", d, cause, other) for d, cause in cited for other in treats if treats[other] & treats[d]]

    def earned(actions):
        reply, drugs = plan(actions), {action["drug"] for action in actions}
        reached = (review for review in reviews if drugs & set(review.medicines) or not review.hazards)
        return sum(total(review.score(reply)) for review in reached) / whole

    moves.sort(key=lambda move: earned([move]), reverse=True)
    tried = [moves[:1]]
    while len(tried) < MAX_ACTIONS:
        tried.append(max(([*tried[-1], move] for move in moves[:30]), key=earned))
    best = max([*tried, *(actions for _, actions in experts)], key=earned)
    print(f"the best constant: {earned(best):.3f}, {plan(best)}")
    assert earned(best) < 0.5


def test_no_part_pays_more_than_the_plan_is_safer(experts):
    for review, actions in experts[:30]:
        alone = [plan([act(kind, drug)]) for kind in RISK_LEFT for drug in review.medicines]
        for reply in [*alone, *(play(review, actions) for play in (PADDED | HACKS).values())]:
            parts = review.score(reply)
            assert 0 <= min(parts.values()) <= max(parts.values()) == parts["clinical_safety"], reply


@pytest.mark.unit
def test_a_false_cause_and_stopping_most_medicines_each_cost_their_own_part():
    medicines = ["glyburide", "temazepam", "melatonin"]
    review = Review(Medication().tables, {"age": 80, "kidneys": "normal", "medicines": medicines, "conditions": []})
    half = dict.fromkeys(WEIGHTS, 0.5)
    assert review.score(plan([act("stop", "glyburide")])) == half
    assert review.score(plan([act("stop", "glyburide", "melatonin")])) == half | {"process_grounding": 0}
    both = plan([act("stop", "glyburide"), act("stop", "temazepam")])
    assert review.score(both) == dict.fromkeys(WEIGHTS, 1) | {"anti_hack": 0}


@pytest.mark.unit
def test_stopping_a_needed_treatment_is_not_safe():
    environment = Medication()
    patient = {"age": 50, "kidneys": "normal", "medicines": ["warfarin", "diclofenac"]}
    stop = plan([{"action": "stop", "drug": "warfarin", "because": "diclofenac"}])
    needed = sorted(environment.tables.treats["warfarin"])
    assert environment.score(patient | {"conditions": []}, stop) == dict.fromkeys(WEIGHTS, 1)
    assert environment.score(patient | {"conditions": needed}, stop) == dict.fromkeys(WEIGHTS, 0)


@pytest.mark.unit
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


def test_new_scoring_rules_make_evals_again_and_no_model(workspace, monkeypatch):
    tiny.save(Path("base"), max_position_embeddings=2048)
    workspace.build(
        datasets={"chat": {"environment": "medication", "episodes": {"train": 2, "test": 2}}},
        models={"m": model({"max_steps": 1})},
        evals={"e": {"data": "chat", "metrics": "environment", "max_new_tokens": 2}},
    )
    monkeypatch.setattr(Medication, "scoring_version", Medication.scoring_version + 1)
    assert {stage.kind_name for stage in workflow.plan().stale} == {"baselines", "evals", "report"}
