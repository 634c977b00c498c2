"""How a model decides: what its replies may be, how sure it is of a label, and when it abstains."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from snaketune.data.messages import Completion
from snaketune.data.output.spec import FILE, OutputSpec
from snaketune.system.files import read_json, write_json

ABSTAINED = "abstained"
LEAST_DOUBT = 1e-7
"""Of 1 - p. fp32 cannot tell a surer reply from a certain one."""


@dataclass(frozen=True)
class Decision:
    """A label's probability is the logistic function of `slope` times its log-odds, plus `intercept`."""

    output: OutputSpec
    slope: float = 1.0
    intercept: float = 0.0
    rows: int = 0
    """The validation rows that those two were fitted on."""
    abstain_below: float | None = None

    def applied(self, reply: Completion) -> Completion:
        """Give a label its probability, and withhold it if that is too low. A limit may cut off just its stop token."""
        if reply.log_prob is None or not self.output.labels:
            return reply
        if not reply.stopped and (self.output.several or reply.content not in self.output.labels):
            return reply._replace(content="") if self.abstain_below else reply
        probability = (1 + math.tanh((self.slope * log_odds(reply.log_prob) + self.intercept) / 2)) / 2
        if probability < (self.abstain_below or 0):
            reply = reply._replace(content="", fault=ABSTAINED)
        return reply._replace(probability=probability)

    def write(self, folder: Path) -> None:
        self.output.write(folder)
        if self.output.labels:
            calibration = {"slope": self.slope, "intercept": self.intercept, "rows": self.rows}
            more = {"calibration": calibration, "abstain_below": self.abstain_below}
            write_json(folder / FILE, read_json(folder / FILE) | more)

    @classmethod
    def read(cls, folder: Path | None) -> "Decision | None":
        """Read that of a dataset, a calibration or a release, if it has one."""
        if not folder or not (output := OutputSpec.read(folder)):
            return None
        stored = read_json(folder / FILE)
        return cls(output, **stored.get("calibration", {}), abstain_below=stored.get("abstain_below"))


def log_odds(log_prob: float) -> float:
    return log_prob - math.log(max(-math.expm1(log_prob), LEAST_DOUBT))


def of_datasets(folders: Iterable[Path]) -> Decision | None:
    """Allow what the first of these datasets does, and what the others with that kind of `output` do."""
    first, *others = map(OutputSpec.read, folders)
    if first is None:
        return None
    alike = [
        each
        for each in (first, *others)
        if each and (bool(each.labels), each.several) == (bool(first.labels), first.several)
    ]
    if first.labels:
        labels = list(dict.fromkeys(label for each in alike for label in each.labels))
        are_sorted = all(list(each.labels) == sorted(each.labels) for each in alike)
        return Decision(OutputSpec(tuple(sorted(labels) if are_sorted else labels), first.several))
    if len(schemas := list(dict.fromkeys(json.dumps(each.schema) for each in alike))) == 1:
        return Decision(first)
    moved = (json.loads(text.replace('"$ref": "#', f'"$ref": "#/anyOf/{n}')) for n, text in enumerate(schemas))
    return Decision(OutputSpec(schema={"anyOf": [{key: each[key] for key in each if key != "$id"} for each in moved]}))
