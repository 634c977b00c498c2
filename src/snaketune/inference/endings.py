"""How likely a local model is to go on with each of several endings."""

from itertools import takewhile

import numpy as np

from snaketune.compute import no_grad
from snaketune.inference.local import LocalClient
from snaketune.system import hashes
from snaketune.tokens.store import Tokens


def probabilities(client: LocalClient, texts: list[list[int]], lead: str, endings: list[str]) -> list[list[float]]:
    """Return, for each text followed by `lead`, the probability of each ending. They are cached like replies.

    An ending has no end mark, so what belongs to a longer one, as `10` is to `1`, is taken off it.
    """
    common, *whole = (client.tokenizer.encode(lead + each, add_special_tokens=False) for each in ("", *endings))
    given = len(list(takewhile(lambda column: len(set(column)) == 1, zip(common, *whole, strict=False))))
    tails, room = [each[given:] for each in whole], client.context - max(map(len, whole))
    client.cache.refresh()
    found = []
    for text in texts:
        start = text[:room] + common[:given]
        if not (entry := client.cache.get(key := hashes.of_value([start, "endings", tails]), 1)):
            sequences = [Tokens.joined(start, tail) for tail in tails]
            begun = np.exp(no_grad.summed_log_probs(client.load(sequences[:2]), sequences, client.share))
            entry = client.cache.put(key, 1, {"endings": _without_longer(tails, begun.tolist())}, 1, True)
        found.append(entry["endings"])
    return found


def _without_longer(tails: list[list[int]], begun: list[float]) -> list[float]:
    own: dict[int, float] = {}
    for number, tail in sorted(enumerate(tails), key=lambda each: -len(each[1])):
        own[number] = begun[number] - sum(share for other, share in own.items() if tails[other][: len(tail)] == tail)
    return [own[number] for number in range(len(tails))]
