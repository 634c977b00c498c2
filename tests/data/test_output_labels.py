"""`output` with labels, and the shapes of rows that `output` takes."""

from pathlib import Path

import pytest
import tiny
from pydantic import ValidationError
from raw_data import USER, build, of_rows, scratch, write_table  # noqa: F401 - fixtures

from snaketune.config import output
from snaketune.config.datasets import Dataset
from snaketune.data import builders, prepare
from snaketune.data.output import label_form
from snaketune.data.output.spec import OutputSpec
from snaketune.data.rows import read_rows, reference_reply
from snaketune.data.splits import leaks, prompt_digest
from snaketune.errors import UserError

pytestmark = pytest.mark.unit

SEVERAL = {"several": True}


def rows_of(replies, asked="question"):
    return [{"prompt": f"{asked} {index}", "completion": reply} for index, reply in enumerate(replies)]


def written(replies, **settings):
    return [reference_reply(row) for row in of_rows(rows_of(replies), **settings)[0]]


def with_test_rows(train, test, **settings):
    tiny.write_rows(Path("train.jsonl"), train)
    tiny.write_rows(Path("test.jsonl"), test)
    dataset = Dataset.model_validate({"source": {"train": "train.jsonl", "test": "test.jsonl"}} | settings)
    summary = prepare.prepare("d", dataset, 42, None, Path("out"))
    return [reference_reply(row) for row in read_rows(Path("out/test.jsonl"))], summary


def stored():
    return OutputSpec.read(Path("out"))


def test_the_labels_are_those_of_the_training_rows_and_a_held_out_one_is_kept_and_named():
    train = rows_of(["delivery", "billing", "delivery"]) + [{"prompt": "held out 0", "completion": "leaked"}]
    test, summary = with_test_rows(train, rows_of(["billing", "refund"], "held out"), output="labels")
    assert (stored(), test) == (OutputSpec(("billing", "delivery")), ["billing", "refund"])
    assert summary["output"] == {
        "labels": {"billing": 1, "delivery": 2},
        "several": False,
        "held_out_misfits": {"test": 1},
    }
    said = "\n".join(prepare.describe(summary))
    assert "output: one of 2 labels, from 'delivery' (2 training rows) to 'billing' (1)" in said
    assert "test.jsonl:2: no training row has the label 'refund'" in said


def test_labels_that_differ_in_case_or_spaces_are_named_with_their_lines():
    with pytest.raises(UserError, match="differ only in case or spaces") as error:
        with_test_rows(rows_of(["top up", "card", "top  up"]), rows_of(["Card "], "held out"), output="labels")
    assert "'top up' (train.jsonl:1) and 'top  up' (train.jsonl:3)" in str(error.value)
    assert "'card' (train.jsonl:2) and 'Card ' (test.jsonl:1)" in str(error.value)


def test_a_given_list_settles_the_spelling_in_every_split():
    test, summary = with_test_rows(
        rows_of(["TopUp", "card"]), rows_of([" Card"], "held out"), output=["top up", "card", "fee"]
    )
    assert (stored().labels, test) == (("top up", "card", "fee"), ["card"])
    assert "'TopUp' as 'top up', ' Card' as 'card'" in summary["notes"][1]
    assert summary["notes"][2] == "warning: no training row has these labels: fee"
    assert written(["US", "us "], output=["US", "us"]) == ["US", "us"]
    with pytest.raises(UserError, match="rows.jsonl:1: a label is not in `output.labels`"):
        written(["Us"], output=["US", "us"])


def test_a_label_outside_the_list_is_a_bad_row():
    with pytest.raises(UserError, match=r"rows.jsonl:2: a label is not in .*'biling'. Did you mean 'billing'"):
        written(["fee", "biling"], output=["billing", "fee"])
    assert written(["fee", "biling"], output=["billing", "fee"], skip_bad_rows=True) == ["fee"]


def test_several_labels_are_a_json_list_in_the_labels_order():
    replies = [["a", "é"], '["a","é"]', "['a', 'é']", "a, é", " é ;a;", "a,a", [], "7, a", [7]]
    assert written(replies, output={"labels": ["é", "a", 7]} | SEVERAL) == [
        *['["é", "a"]'] * 5,
        *('["a"]', "[]", '["a", "7"]', '["7"]'),
    ]
    assert written(["b; a", "c", ["c", "a"]], output=SEVERAL) == ['["a", "b"]', '["c"]', '["a", "c"]']
    assert stored() == OutputSpec(("a", "b", "c"), several=True)


def test_a_given_list_says_whether_a_comma_is_part_of_a_label():
    setting = {"labels": ["food, drink", "travel"]} | SEVERAL
    assert written(["food, drink", "travel; food, drink"], output=setting) == [
        '["food, drink"]',
        '["food, drink", "travel"]',
    ]


@pytest.mark.parametrize(
    ("replies", "setting", "message"),
    [
        (["a, b; c"], SEVERAL, "rows.jsonl:1: it is not clear where the labels end"),
        (["a, b", "c; d"], SEVERAL, "rows.jsonl:1 has ',' between labels, but rows.jsonl:2 has ';'"),
        (["a, b", ["a, b"]], SEVERAL, "but the label 'a, b' holds one"),
        (["a, b"], {"labels": ["a", "b", "a, b"]} | SEVERAL, "not clear where the labels end"),
        (['["a", "b"'], SEVERAL, "rows.jsonl:1: the reply is no list of labels"),
        ([["a", None]], SEVERAL, "rows.jsonl:1: a label in the list is empty, or is not text"),
        (["a", ["a", "b"]], "labels", "rows.jsonl:2: the reply is a list.*`several: true`"),
        (["a", "a"], "labels", "only the label 'a'"),
    ],
)
def test_what_is_ambiguous_is_refused(replies, setting, message):
    with pytest.raises(UserError, match=message):
        written(replies, output=setting)


def test_labels_that_are_probably_several_or_free_text_get_a_warning():
    assert "'a|b' is read as one label" in of_rows(rows_of(["a", "b", "a|b"]), output="labels")[2]["notes"][1]
    assert "free text" in of_rows(rows_of(map(str, range(12))), output="labels")[2]["notes"][1]


def test_the_labels_have_a_limit(monkeypatch):
    monkeypatch.setattr(label_form, "MAX_LABELS", 3)
    with pytest.raises(UserError, match="by rows.jsonl:4 the training rows have more than 3 labels"):
        written("abcd", output="labels")


def test_rows_that_mean_the_same_are_duplicates():
    rows, _, summary = of_rows([{"prompt": "q", "completion": each} for each in ("a, b", ["b", "a"])], output=SEVERAL)
    assert (len(rows), summary["duplicates"]) == (1, 1)


def test_output_moves_no_row_to_another_split():
    def held_out(**settings):
        rows = of_rows(rows_of(["B, a", "c"] * 20), split={"test": 0.5, "by": "row"}, **settings)[1]
        return [row["messages"][0] for row in rows]

    assert held_out(output=SEVERAL) == held_out() != []


def test_every_trained_reply_of_a_conversation_is_written_and_no_other():
    said = [{"role": "assistant", "content": text} for text in ("Hello!", "b,a", "b")]
    rows = of_rows([{"messages": [USER, said[0] | {"weight": 0}, USER, said[1], USER, said[2]]}], output=SEVERAL)[0]
    assert [each["content"] for each in rows[0]["messages"][1::2]] == ["Hello!", '["a", "b"]', '["b"]']
    assert leaks.trained_prompts(Path("out")).tolist() == [prompt_digest(rows[0])]


def test_a_bad_example_is_written_in_the_one_form_only_if_it_fits():
    pairs = [{"prompt": f"q{n}", "chosen": "b, a", "rejected": each} for n, each in enumerate(["a", "Sorry, no"])]
    marked = [{"prompt": "q", "completion": each, "label": each == "c"} for each in ("c", "b,a", "d")]
    rows = of_rows(pairs + marked, output=SEVERAL)[0]
    assert stored().labels == ("a", "b", "c")
    assert [(row.get("rejected") or row["completion"])[0]["content"] for row in rows] == [
        *('["a"]', "Sorry, no"),
        *('["c"]', '["a", "b"]', "d"),
    ]
    pairs = [{"prompt": "q", "chosen": "a", "rejected": "A"}, {"prompt": "r", "chosen": "b", "rejected": "a"}]
    assert of_rows(pairs, output="labels")[0][0]["rejected"][0]["content"] == "A"
    with pytest.raises(UserError, match="the same, but for their spelling"):
        of_rows([{"prompt": "q", "chosen": "a, b", "rejected": "b,a"}], output=SEVERAL)


def test_bare_prompts_need_the_output_written_out():
    assert of_rows([{"prompt": "q"}], output=["a", "b"])[0] == [{"prompt": [{"role": "user", "content": "q"}]}]
    assert stored().labels == ("a", "b")
    for setting, message in (("labels", "no label for a reply. Add rows, or list"), ("json", "no training row has")):
        with pytest.raises(UserError, match=message):
            of_rows([{"prompt": "q"}], output=setting)


def test_a_builders_rows_are_held_to_it():
    Path("mine.py").write_text("def tagged(row):\n    return {'prompt': row['a'], 'completion': row['b'].split()}\n")
    builder = builders.user_builder(Path("mine.py"), "tagged")
    rows = build(write_table("a.csv", [("a", "b"), ("q", "y x")]), builder, output=SEVERAL)[0]
    assert reference_reply(rows[0]) == '["x", "y"]'


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "plain text has no reply"),
        ({"prompt": "q", "completion": "<think>so</think>a"}, "a reply has reasoning"),
        ({"prompt": "q", "completion": "a", "reasoning": "so"}, "a reply has reasoning"),
        ({"prompt": "q", "completion": "a", "tool_calls": [{"name": "f", "arguments": {}}]}, "a reply calls a tool"),
    ],
)
def test_rows_that_cannot_keep_to_it_are_refused(row, message):
    columns = {part: part for part in row if part in ("reasoning", "tool_calls")}
    with pytest.raises(UserError, match=f"rows.jsonl:1: {message}"):
        of_rows([row], output=["a", "b"], columns=columns)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"output": "label"}, "Did you mean 'labels'"),
        ({"output": "order.json"}, "write {schema: order.json}"),
        ({"output": {}}, "needs either `labels` or `schema`"),
        ({"output": {"labels": ["a", "b"], "schema": "s.json"}}, "needs either"),
        ({"output": {"schema": "s.json"} | SEVERAL}, "is for `labels`"),
        ({"output": {"labels": "a, b"}}, "should be a list"),
        ({"output": ["a"]}, "nothing to choose"),
        ({"output": ["a", "b", "a"]}, "'a' is listed twice"),
        ({"output": [True, False]}, "put quotes round it"),
        ({"output": list(range(output.MAX_LABELS + 1))}, "1,000 is the most"),
        ({"output": "labels", "environment": "medication"}, "does not go with an `environment`"),
        ({"output": "labels", "tools": "mine.py:search"}, "does not go with `tools` that are run"),
        ({"output": "labels", "source": None, "generate": {"model": "m", "prompts": "p"}}, "Set it on the dataset of"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(ValidationError) as error:
        Dataset.model_validate({"source": "a.csv"} | settings)
    assert message in str(error.value)
