"""What a dataset's `output` adds to its key, and which results carry output.json."""

import json
from pathlib import Path

import pytest
import tiny

from snaketune import workflow
from snaketune.data.output.spec import OutputSpec
from snaketune.data.splits import drawn_validation

PROPERTIES = {"a": {"type": "integer"}, "b": {"type": "integer"}}
ROWS = [{"prompt": f"say {n}", "completion": {"a": n, "b": 1}} for n in range(12)]


@pytest.mark.parametrize("in_a_file", [True, False])
def test_the_order_of_a_schemas_keys_is_in_the_key(workspace, in_a_file):
    tiny.write_rows(Path("rows.jsonl"), ROWS)

    def built(properties, file="s.json"):
        Path(file).write_text(json.dumps(schema := {"properties": properties}))
        output = {"schema": file if in_a_file else schema}
        return "datasets/d" in workspace.build(datasets={"d": {"source": "rows.jsonl", "output": output}})

    assert built(PROPERTIES)
    assert not built(PROPERTIES, "moved.json")
    assert built(dict(reversed(PROPERTIES.items())))
    assert list(OutputSpec.read(Path("results/datasets/d")).schema["properties"]) == ["b", "a"]


def test_generated_and_drawn_datasets_have_the_output_of_their_origin(workspace):
    tiny.write_rows(Path("rows.jsonl"), [{"prompt": f"say {n}", "completion": "ab"[n % 2]} for n in range(12)])
    datasets = {
        "d": {"source": "rows.jsonl", "output": "labels"},
        "made": {"generate": {"model": "m", "prompts": "d"}},
    }
    workspace.write(datasets=datasets, models={"m": {"base": "base"}})
    config = workflow.plan().config
    assert config.output_of("made") == config.datasets["d"].output is not None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("snaketune.generate.run.make", lambda given, out: None)
        workspace.make("datasets/d", "datasets/made")
    drawn_validation.copy_without(Path("results/datasets/d"), Path("results/datasets/d"), [], Path("copy"))
    assert OutputSpec.read(Path("results/datasets/made")) == OutputSpec.read(Path("copy")) == OutputSpec(("a", "b"))
