"""Times a model's replies to its test rows, held to its `output` and free. Run it in the model's workspace."""

import argparse
import statistics
import time

from snaketune import workflow
from snaketune.evaluation import row_selection
from snaketune.inference.cache import NoCache
from snaketune.inference.request import Request
from snaketune.inference.saved_model import cached_client
from snaketune.models.resolved import ResolvedModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="of the config, trained on a dataset with `output`")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    model = ResolvedModel.from_config(workflow.plan().config, options.model)
    client = cached_client(model, True, [])
    client.cache, client.quiet, held = NoCache(), True, client.decision
    rows = row_selection.sampled_rows(next(iter(model.datasets.values())), options.rows, 0)
    requests, times, replies = [Request(row, 128) for _, row in rows], {"held": [], "free": []}, {}
    client.generate(requests[:2])  # loads the model, and proves its fast paths
    for way in [*times] * options.repeats:
        client.decision, began = held if way == "held" else None, time.perf_counter()
        replies[way] = client.generate(requests)
        times[way].append(time.perf_counter() - began)
        print(f"{way}: {times[way][-1]:.1f} s, {sum(len(each.ids) for each in replies[way]):,} tokens", flush=True)
    same = sum(one.content == other.content for one, other in zip(*replies.values(), strict=True))
    ratio = statistics.median(one / other for one, other in zip(*times.values(), strict=True))
    print(f"held takes {ratio:.2f} of free's time; the same text in {same} of {len(requests)} replies")


if __name__ == "__main__":
    main()
