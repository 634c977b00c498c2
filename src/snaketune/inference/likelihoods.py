"""How likely a local model is to go on with each of several labels."""

from itertools import takewhile

import numpy as np

from snaketune.inference.local import LocalClient
from snaketune.inference.token_model import TokenModel
from snaketune.system import hashes
from snaketune.terminal import Progress
from snaketune.tokens.store import Tokens


def label_log_probs(
    model: TokenModel, prompts: list[list[int]], labels: list[list[int]], quiet: bool = False
) -> np.ndarray:
    """Return a line for each prompt, with the log-probability of each label after it. A prompt is computed once."""
    sequences = [Tokens.joined(prompt, label) for prompt in prompts for label in labels]
    advance = (lambda _: None) if quiet else Progress("labels", len(sequences), as_share=True).advance
    return model.log_probs(sequences, advance).reshape(len(prompts), -1)


def continuation_probabilities(
    client: LocalClient, texts: list[list[int]], lead: str, continuations: list[str]
) -> list[list[float]]:
    """Return, for each text followed by `lead`, the probability of each continuation. They are cached like replies.

    A continuation has no stop token, so what belongs to a longer one, as `10` is to `1`, is taken off it.
    """
    common, *whole = (client.tokenizer.encode(lead + each, add_special_tokens=False) for each in ("", *continuations))
    given = len(list(takewhile(lambda column: len(set(column)) == 1, zip(common, *whole, strict=False))))
    labels, room = [each[given:] for each in whole], client.context - max(map(len, whole))
    client.cache.refresh()
    found = []
    for text in texts:
        prompt = text[:room] + common[:given]
        if not (entry := client.cache.get(key := hashes.of_value([client.key_of(prompt), "endings", labels]), 1)):
            (begun,) = np.exp(label_log_probs(client.model, [prompt], labels, quiet=True)).tolist()
            entry = client.cache.put(key, 1, {"endings": _without_longer(labels, begun)}, 1, True)
        found.append(entry["endings"])
    return found


def _without_longer(labels: list[list[int]], begun: list[float]) -> list[float]:
    own: dict[int, float] = {}
    for number, label in sorted(enumerate(labels), key=lambda each: -len(each[1])):
        own[number] = begun[number] - sum(share for other, share in own.items() if labels[other][: len(label)] == label)
    return [own[number] for number in range(len(labels))]
