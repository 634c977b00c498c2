"""Finds the rows that give one prompt different replies."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from snaketune.audit.rows import Finding, audit_rows
from snaketune.data import splits

NAMED = 3


def find(folder: Path, are_labels: bool) -> list[Finding]:
    """List such rows, first those whose reply the fewest of their prompt's rows have.

    Among pairs and rated replies one prompt may well have many good replies, so they count only as labels.
    """

    def answered() -> Iterator[tuple[int, str, int, str]]:
        for each in audit_rows(folder):
            if (reply := each.reply) and (are_labels or "messages" in each.row):
                asked = splits.digest([splits.prompt_digest(each.row), splits.input_digest(each.row)])
                yield asked, reply.strip(), each.number, each.place

    prompts, times = np.unique(array("Q", (asked for asked, *_ in answered())), return_counts=True)
    repeated = set(prompts[times > 1].tolist())
    groups: dict[int, dict[int, list[tuple[int, str]]]] = defaultdict(lambda: defaultdict(list))
    for asked, reply, number, place in answered() if repeated else ():
        if asked in repeated:
            groups[asked][splits.digest(reply)].append((number, place))
    ranked = []
    for replies in (list(group.values()) for group in groups.values() if len(group) > 1):
        total = sum(map(len, replies))
        for alike in replies:
            others = [each[0][1] for each in replies[: NAMED + 1] if each is not alike][:NAMED]
            reason = f"the same prompt has a different reply at {', '.join(others)}"
            reason += f" and {len(replies) - 1 - NAMED:,} more" * (len(replies) - 1 > NAMED)
            ranked += [(len(alike) / total, replies[0][0][0], number, reason, others) for number, _ in alike]
    return [Finding(number, reason, {"conflicts_with": others}) for *_, number, reason, others in sorted(ranked)]
