import json

import pytest
import tiny

from snaketune.cli import predict
from snaketune.config.datasets import Dataset
from snaketune.data.prepare import prepare
from snaketune.data.records import Record
from snaketune.errors import BadRow, UserError
from snaketune.tasks.first_rows import BUILDERS, first_rows

pytestmark = pytest.mark.unit


def dataset(folder, **options):
    file = tiny.write_rows(folder / "rows.jsonl", [{"q": f"q{n}", "a": f"a{n}"} for n in range(100)])
    columns = {"prompt": "q", "completion": "a"}
    return Dataset(source=str(file), columns=columns, split={"test": 0}, builder="first_rows", options=options)


@pytest.mark.parametrize(
    ("options", "kept"), [({"rows": 3}, 3), ({"rows": 500}, 100), ({"share": 0.07}, 7), ({"share": 0.001}, 1)]
)
def test_the_first_rows_are_kept_and_the_rest_counted(tmp_path, options, kept):
    summary = prepare("d", dataset(tmp_path, **options), 0, BUILDERS["first_rows"], tmp_path)
    rows = map(json.loads, (tmp_path / "train.jsonl").read_text().splitlines())
    assert [row["messages"][0]["content"] for row in rows] == [f"q{n}" for n in range(kept)]
    assert (summary["read"], summary["left_out_by_builder"]) == (100, 100 - kept)


def test_a_bad_row_among_the_first_keeps_its_fault():
    first, second = first_rows([Record("f:1", {}, BadRow("broken", "a", "mend it"))] * 2, share=0.5)
    assert (str(first.fault), first.fault.cause) == ("a: broken (mend it)", "broken")
    assert second.fault.cause == "past the first rows"


def test_predict_reads_new_rows_by_the_columns_without_a_warning(tmp_path, capsys):
    prompts = predict._prompts([dataset(tmp_path, rows=3)], None, ())
    assert "new question" in json.dumps(prompts.read({"q": "new question"}))
    assert capsys.readouterr() == ("", "")


def test_a_column_that_reaches_no_message_is_still_named(tmp_path):
    cut = dataset(tmp_path, rows=3)
    tiny.write_rows(tmp_path / "rows.jsonl", [{"q": f"q{n}", "a": "a", "passage": "long " * 99} for n in range(9)])
    assert "'passage' has long text" in json.dumps(prepare("d", cut, 0, BUILDERS["first_rows"], tmp_path))


@pytest.mark.parametrize("options", [{}, {"rows": 1, "share": 0.5}, {"rows": 0}, {"rows": 0.5}, {"share": 2}])
def test_wrong_options_are_named(options):
    with pytest.raises(UserError, match="^options"):
        list(first_rows([], **options))
