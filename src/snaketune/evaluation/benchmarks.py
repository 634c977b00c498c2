"""Runs standard benchmarks, through lm-evaluation-harness. A metric is named TASK/METRIC."""

import math
import random
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import PreTrainedTokenizerBase

from snaketune.errors import UserError
from snaketune.evaluation import aggregate, benchmark_data, intervals, table
from snaketune.evaluation.inputs import Evaluation
from snaketune.inference import frozen_model
from snaketune.models import hardware, loading
from snaketune.terminal import say


def run(
    given: Evaluation, weights: loading.Weights, tokenizer: PreTrainedTokenizerBase, out: Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Run the eval's benchmarks and write their rows into `out`. Return the metrics and the summary."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    name, spec, device = given.name, given.spec, hardware.for_evaluation()
    options = {option: value for option, value in spec.options.items() if option != "include_path"}
    with benchmark_data.tasks(name, spec, []) as (manager, tasks):
        sizes = {task: len(loaded.eval_docs) for task, loaded in tasks.items()}
        drawn = {task: random.Random(given.seed).sample(range(n), min(spec.limit or n, n)) for task, n in sizes.items()}
        say(f"running {', '.join(spec.benchmarks)} on {device}")
        model = frozen_model.load(weights, device).inner
        results = lm_eval.simple_evaluate(
            HFLM(model, tokenizer=tokenizer, batch_size=options.pop("batch_size", 8)),
            tasks=list(spec.benchmarks),
            task_manager=manager,
            samples={task: sorted(rows) for task, rows in drawn.items()} if spec.limit else None,
            fewshot_random_seed=given.seed,
            bootstrap_iters=1000,
            **options,
        )
    entries = _entries(results["samples"])
    found, lower = {}, []
    for task, reported in results["results"].items():
        for key, value in reported.items():
            measure, _, kind = key.partition(",")
            if not kind or measure.endswith("_stderr") or not isinstance(value, int | float):
                continue
            metric, spread = _name(task, measure, kind), reported.get(f"{measure}_stderr,{kind}")
            if not math.isfinite(value):
                raise UserError(f"evals.{name}: {metric} is not finite. Check the model's weights.")
            rows = [entry["scores"][metric] for entry in entries if metric in entry["scores"]]
            if rows and math.isclose(fmean(rows), value, abs_tol=1e-6):
                found[metric] = aggregate.summarize(name, entries, metric)
            else:  # no mean of rows, such as a perplexity or a group's score: it has the harness's error, and no pairs
                low, high = (
                    value + side * intervals.Z * spread if isinstance(spread, float) else None for side in (-1, 1)
                )
                found[metric] = {"value": value, "low": low, "high": high, "n": reported.get("sample_len", len(rows))}
                for entry in entries:
                    entry["scores"].pop(metric, None)
            lower += [metric] * (results["higher_is_better"].get(task, {}).get(measure) is False)
    table.write_rows(entries, out)
    return found, {"parameters": model.num_parameters(), "lower_is_better": lower}


def _entries(samples: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}
    for task, sample in ((name, each) for name in sorted(samples) for each in samples[name]):
        place = f"{task}:{sample['doc_id']}"
        asked = [{"role": "user", "content": str(sample["arguments"][0][0])}]
        entry = {"place": place, "group": place, "prompt": asked, "reference": str(sample["target"]), "scores": {}}
        entries.setdefault(place, entry)["scores"] |= {
            _name(task, measure, sample["filter"]): float(sample[measure])
            for measure in sample["metrics"]
            if hasattr(sample[measure], "__float__")
        }
    return list(entries.values())


def _name(task: str, measure: str, kind: str) -> str:
    return f"{task}/{measure}" + ("" if kind == "none" else f",{kind}")
