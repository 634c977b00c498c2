"""A classifier from its rows to its release: the decision that is evaluated is the one that every command gives."""

import json
import math
import threading
from contextlib import chdir
from functools import partial
from itertools import chain
from pathlib import Path

import llama
import numpy as np
import openai
import pytest
import tiny
from llama import llama_cpp  # noqa: F401
from templates import user
from workspaces import Workspace, model, wait_for

from snaketune import cli, workflow
from snaketune.data.checks.output import form_of
from snaketune.data.messages import Completion
from snaketune.data.output.spec import OutputSpec
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.evaluation import calibration
from snaketune.generate import sampling
from snaketune.inference import decision
from snaketune.models import loading
from snaketune.models.resolved import ResolvedModel
from snaketune.serving import app, chat_model

LABELS = ["colour", "colour of fruit", "thing"]
ROWS = [
    {"prompt": f"{n} {word}", "completion": LABELS[min(place // 3, 2)]}
    for n in range(14)
    for place, word in enumerate(tiny.WORDS)
]
SORTED = {"source": "chat.jsonl", "split": {"test": 0.2}, "output": "labels"}
EVALS = {"e": {"data": "chat", "metrics": ["label_accuracy"]}}
TRAINED = model({"max_steps": 24})


def entries(name="m"):
    return list(read_rows(Path("results/evals/e", name, "predictions.jsonl")))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("sorted")).fill()
    tiny.write_rows(space.folder / "chat.jsonl", ROWS)
    with chdir(space.folder):
        space.build(datasets={"chat": SORTED}, models={"m": TRAINED}, evals=EVALS, releases={"r": {"model": "m"}})
    return space


@pytest.fixture
def space(built, monkeypatch):
    monkeypatch.chdir(built.folder)
    built.build(models={"m": TRAINED})
    return built


def predicted(*asked):
    tiny.write_rows(Path("asked.jsonl"), [{"prompt": each} for each in asked])
    cli.main(["predict", "releases/r", "asked.jsonl", "--out", "out.jsonl"])
    return list(read_rows(Path("out.jsonl")))


def test_the_start_and_the_model_give_only_labels_and_the_model_is_calibrated_on_rows_that_it_held_out(space):
    (start,) = Path("results/baselines/e").glob("*/predictions.jsonl")
    assert {each["label"] for each in (*entries(), *read_rows(start))} <= set(LABELS)
    stored = space.read("releases/r/output.json")
    assert stored["labels"] == LABELS
    assert stored["calibration"]["rows"] == space.read("models/m/drawn.json")["rows"] == 20
    assert stored["calibration"]["slope"] != 1
    assert "held to the labels in `output.json`" in Path("results/releases/r/README.md").read_text()


def test_predict_and_serve_give_the_evals_label_and_probability_and_abstain_alike(space):
    known = sorted(entries(), key=lambda each: each["probability"])
    unsure, sure = known[0], known[-1]
    least = (unsure["probability"] + sure["probability"]) / 2
    assert "models/m" not in space.build(models={"m": TRAINED | {"abstain_below": least}})
    assert all((each["label"] == "") == (each["probability"] < least) for each in entries())
    asked = [each["prompt"][-1]["content"] for each in (unsure, sure)]
    rows = predicted(*asked)
    assert [(row["reply"], row.get("reply_fault")) for row in rows] == [("", "abstained"), (sure["label"], None)]
    expected = pytest.approx([unsure["probability"], sure["probability"]], abs=1e-4)
    assert [row["reply_probability"] for row in rows] == expected

    resolved = ResolvedModel.from_config(workflow.plan().config, "m")
    server = app.ApiServer(
        chat_model.ChatModel("m", resolved, loading.trained_weights(resolved)), "127.0.0.1", llama.free_port()
    )
    (thread := threading.Thread(target=server.run)).start()
    try:
        wait_for(lambda: server.started)
        ask = openai.OpenAI(
            base_url=f"http://127.0.0.1:{server.config.port}/v1", api_key="none"
        ).chat.completions.create
        choices = [ask(model="m", messages=[user(text)]).choices[0] for text in asked]
        streams = [[part.choices[0] for part in ask(model="m", messages=[user(text)], stream=True)] for text in asked]
    finally:
        server.should_exit = True
        thread.join()
    assert [(each.message.content, bool(each.message.refusal)) for each in choices] == [
        ("", True),
        (sure["label"], False),
    ]
    assert ["".join(part.delta.content or "" for part in parts) for parts in streams] == ["", sure["label"]]
    assert [each.reply_probability for each in choices] == expected == [each[-1].reply_probability for each in streams]


def test_a_top_up_keeps_its_parents_labels_and_grpo_and_generate_write_only_labels(space):
    tiny.write_rows(
        Path("more.jsonl"),
        [{"prompt": f"{w}?", "completion": ["thing", "verb"][n % 2]} for n, w in enumerate(tiny.WORDS)],
    )
    Path("mine.py").write_text(
        f"def known(completions, **_):\n    said = [each[-1]['content'] for each in completions]\n"
        f"    assert set(said) <= {set(LABELS)}\n    return [float(len(each)) for each in said]\n"
    )
    group = {"num_generations": 4, "max_steps": 2, "max_completion_length": 40, "temperature": 3}
    written = {"generate": {"model": "start", "prompts": "chat", "limit": 8, "temperature": 2}}
    before = dict(space.config)
    try:
        space.build(
            datasets={"chat": SORTED, "more": SORTED | {"source": "more.jsonl", "split": {"test": 0}}, "own": written},
            models={
                "m": TRAINED,
                "start": {"base": "base"},
                "later": model({"max_steps": 1}, parent="m", data="more"),
                "grpo": model(group, method="grpo", rewards=["mine.py:known"]),
            },
            evals={"e": EVALS["e"] | {"models": "m"}},
        )
    finally:
        space.config = before
    assert space.read("calibrations/later/output.json")["labels"] == [*LABELS, "verb"]
    replies = [row["messages"][-1]["content"] for row in read_rows(Path("results/datasets/own/train.jsonl"))]
    assert len(replies) == 8 and set(replies) <= set(LABELS)


def test_without_a_verifier_a_cascade_goes_by_the_proposers_probability(space):
    cascade, before = {"proposer": "m", "large": "start", "costs": {"proposer": 1, "large": 10}}, dict(space.config)
    try:
        space.build(models={"m": TRAINED, "start": {"base": "base"}}, evals={"e": EVALS["e"] | {"cascade": cascade}})
    finally:
        space.config = before
    found, chances = space.read("cascades/e/cascade.json"), [each["probability"] for each in entries()]
    assert found["accepting"] == chances
    assert found["at_half"]["cost"] == pytest.approx(0.1 + np.mean(np.array(chances) < 0.5))


def test_adding_output_to_a_trained_models_dataset_retrains_nothing(workspace, capsys):
    tiny.write_rows(Path("chat.jsonl"), ROWS)
    workspace.build(models={"m": model({"max_steps": 1})})
    workspace.config["datasets"]["chat"]["output"] = "labels"
    assert workspace.build() == ["datasets/chat", "tokens/m", "calibrations/m", "report"]
    assert "not calibrated, since 0 validation rows" in capsys.readouterr().err


def test_a_parent_that_abstains_is_not_its_childs_baseline(workspace):
    for settings, is_reused in (({}, True), ({"abstain_below": 0.5}, False)):
        models = {"m": model(**settings), "later": model(parent="m")}
        workspace.write(datasets={"chat": SORTED}, models=models, evals=EVALS)
        assert (workflow.plan().stages["evals/e/later"].baseline == "evals/e/m") == is_reused


@pytest.mark.unit
def test_an_endpoints_reply_is_written_in_the_one_form_or_not_used():
    form = form_of("here", OutputSpec(tuple(LABELS)))
    made = [sampling._in_form(Completion(text), form) for text in ("Thing\n", "It is a thing.")]
    assert [(each.content, each.fault) for each in made] == [("thing", ""), ("It is a thing.", "breaks_output")]


@pytest.mark.unit
def test_a_limit_that_cuts_off_the_stop_token_does_not_get_round_the_threshold():
    decides = decision.Decision(OutputSpec(tuple(LABELS)), abstain_below=0.6)
    cases = (("thing", 0.5), ("thing", 0.7), ("colour of", 0.7))
    assert [decides.applied(Completion(text, log_prob=math.log(p))).content for text, p in cases] == ["", "thing", ""]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"abstain_below": 0.5, "data": "free"}, "abstain_below: only a model whose datasets all have"),
        ({"method": "grpo", "rewards": ["word_count"], "train": {"use_vllm": True}}, "use_vllm: snaketune's own"),
    ],
)
def test_a_setting_that_could_not_be_kept_is_refused(workspace, settings, message):
    workspace.write(datasets={"chat": SORTED, "free": {"source": "chat.jsonl"}}, models={"m": model() | settings})
    with pytest.raises(UserError, match=message):
        workflow.plan()


@pytest.mark.unit
@pytest.mark.parametrize(("slope", "intercept"), [(0.4, -0.5), (1.0, 0.0), (2.0, 1.0)])
def test_the_fit_finds_the_line_that_made_the_rows(slope, intercept):
    draw = np.random.default_rng(0)
    odds = draw.normal(1, 3, 20_000)
    right = draw.random(len(odds)) < 1 / (1 + np.exp(-slope * odds - intercept))
    assert calibration.fit(odds, right) == pytest.approx((slope, intercept), abs=0.08)
    assert decision.log_odds(math.log(0.8)) == pytest.approx(math.log(4))


@pytest.mark.unit
def test_two_datasets_schemas_are_both_allowed_with_their_references(tmp_path):
    import jsonschema

    for kind in ("integer", "boolean"):
        (tmp_path / kind).mkdir()
        OutputSpec(schema={"$defs": {"x": {"type": kind}}, "type": "array", "items": {"$ref": "#/$defs/x"}}).write(
            tmp_path / kind
        )
    fits = jsonschema.Draft202012Validator(decision.of_datasets(tmp_path.iterdir()).output.schema).is_valid
    assert [fits(value) for value in ([1], [True], [1, True])] == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["labels", "several", "json"])
def test_a_random_models_gguf_file_keeps_to_the_output_in_its_eval_in_predict_and_served(workspace, llama_cpp, kind):  # noqa: F811
    import jsonschema

    llama.save_base(Path("wide"))
    label = {"enum": LABELS}
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [1, 2]}, "kind": label},
        "required": ["kind"],
        "additionalProperties": False,
    }
    output, allowed, reply = {
        "labels": ("labels", label, lambda text: text),
        "several": ({"several": True}, {"type": "array", "items": label, "uniqueItems": True}, lambda text: [text]),
        "json": ({"schema": schema}, schema, lambda text: {"n": 1, "kind": text}),
    }[kind]
    tiny.write_rows(Path("chat.jsonl"), [row | {"completion": reply(row["completion"])} for row in ROWS[:96]])
    workspace.build(
        datasets={"chat": SORTED | {"output": output}},
        models={"m": model({"max_steps": 1, "learning_rate": 1e-5}, base="wide")},
        evals={"e": {"data": "chat", "metrics": ["exact_match"]}},
        releases={"r": {"model": "m", "gguf": "Q8_0"}},
    )
    said = [each["reply"] for each in read_rows(Path("results/gguf/r/Q8_0/evals/e/predictions.jsonl"))]
    file = "results/releases/r/r-Q8_0.gguf"
    assert "root ::=" in Path(file).with_name("output.gbnf").read_text()
    tiny.write_rows(Path("asked.jsonl"), [{"prompt": "lamp"}])
    cli.main(["predict", file, "asked.jsonl", "--out", "out.jsonl"])
    said += [row["reply"] for row in read_rows(Path("out.jsonl"))]
    with llama.serving(workspace, file) as (client, _):
        said.append(
            client.chat.completions.create(model="r", messages=[user("lamp")], max_tokens=200)
            .choices[0]
            .message.content
        )
    for text in said:
        jsonschema.validate(text.strip() if kind == "labels" else json.loads(text), allowed)


@pytest.mark.slow
def test_a_random_models_whole_replies_fit_the_schema_of_snips_everywhere(workspace, public_data, llama_cpp):  # noqa: F811
    import jsonschema

    llama.save_base(Path("wide"))
    schema = json.loads((file := public_data / "snips/schema.json").read_text())
    tiny.write_rows(Path("chat.jsonl"), rows := list(read_rows(public_data / "snips/validation.jsonl"))[:48])
    read = {"columns": {"prompt": "text", "completion": "target"}, "output": {"schema": str(file)}}
    workspace.build(
        datasets={"chat": {"source": "chat.jsonl", "split": {"test": 0.3}} | read},
        models={"m": model({"max_steps": 1, "learning_rate": 1e-5}, base="wide")},
        evals={"e": {"data": "chat", "metrics": ["json_match"], "max_new_tokens": 96}},
        releases={"r": {"model": "m", "gguf": "Q8_0"}},
    )
    whole = {}
    for folder in ("evals/e/m", "gguf/r/Q8_0/evals/e"):
        whole[folder] = [
            each["reply"] for each in read_rows(Path("results", folder, "predictions.jsonl")) if each["stopped"]
        ]
    for served in ("releases/r", "results/releases/r/r-Q8_0.gguf"):
        with llama.serving(workspace, served) as (client, _):
            ask = partial(client.chat.completions.create, model="r", max_tokens=96, temperature=1)
            made = [ask(messages=[user(row["text"])], seed=seed).choices[0] for seed, row in enumerate(rows[:12])]
        whole[served] = [each.message.content for each in made if each.finish_reason == "stop"]
    print({where: len(replies) for where, replies in whole.items()})
    assert all(whole.values())
    for text in chain.from_iterable(whole.values()):
        jsonschema.validate(json.loads(text), schema)
