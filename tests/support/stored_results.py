"""Finished evals, written from made-up lines of predictions.jsonl."""

from snaketune.evaluation import aggregate, table
from snaketune.system.files import write_json


def write(model, entries, summary=None, **more):
    """Stores them as the model's result of the eval `e`. `more` goes beside each metric's value."""
    result = table.ResultTable.for_model("e", model)
    metrics = dict.fromkeys(metric for entry in entries for metric in entry["scores"])
    write_json(
        result.folder / table.METRICS, {name: aggregate.summarize("e", entries, name) | more for name in metrics}
    )
    write_json(result.folder / table.SUMMARY, {"lower_is_better": ["loss"]} | (summary or {}))
    table.write_rows(entries, result.folder)
    return result
