"""Makes rows of the best of a prompt's samples, as `keep` and `min_score` say."""

from collections import Counter

from snaketune.config.generation import Generate
from snaketune.data.messages import Message
from snaketune.data.records import Row
from snaketune.data.shapes import CONTENT
from snaketune.generate.sampling import Sample

BELOW = "below_min_score"


def rows(spec: Generate, row: Row, samples: list[Sample], unused: Counter[str]) -> list[Row]:
    """Return the rows that one prompt's whole samples give, with its other columns. `unused` counts the rest."""
    others = {key: value for key, value in row.items() if key not in CONTENT or key == "tools"}
    good = [each for each in samples if _is_good(spec, each)]
    best = max(good, key=_total, default=None)
    if spec.keep == "labels":
        made = [
            {"prompt": _prompt(each), "completion": each.trajectory.response, "label": _is_good(spec, each)}
            for each in samples
        ]
    elif spec.keep == "pairs":
        made = _pair(best, samples, unused)
    else:
        kept = [best] if best and spec.keep == "best" else good
        unused.update({BELOW: len(samples) - len(good), "not_the_best": len(good) - len(kept)})
        made = [{"messages": _untrained(_prompt(each)) + each.trajectory.response} for each in kept]
    return [each | others for each in made]


def _pair(best: Sample | None, samples: list[Sample], unused: Counter[str]) -> list[Row]:
    if best:
        worst = min(samples, key=_total)
        chosen, rejected = best.trajectory.response, worst.trajectory.response
        if best.total != worst.total and chosen != rejected and _prompt(best) == _prompt(worst):
            unused["neither_best_nor_worst"] += len(samples) - 2
            return [{"prompt": _prompt(worst), "chosen": chosen, "rejected": rejected}]
    unused["tied" if best else BELOW] += len(samples)
    return []


def _total(sample: Sample) -> float:
    return sample.total or 0


def _is_good(spec: Generate, sample: Sample) -> bool:
    return spec.min_score is None or _total(sample) >= spec.min_score


def _prompt(sample: Sample) -> list[Message]:
    return [{key: value for key, value in each.items() if key != "weight"} for each in sample.trajectory.prompt]


def _untrained(messages: list[Message]) -> list[Message]:
    return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]
