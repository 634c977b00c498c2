"""An environment in which a model makes a patient's medicine list safer.

Its built-in tables are model-written. It is a training exercise, not medical advice.
"""

import json
import random
from pathlib import Path
from typing import Any

from snaketune.errors import UserError
from snaketune.tasks.medication import tables as csv_tables
from snaketune.tasks.medication.plans import MAX_ACTIONS, Review

MEDICINES = {"easy": 3, "medium": 5, "hard": 7}
ATTEMPTS = 1000
TASK = (
    "Make this medicine list safer, and keep every condition treated. Reply with JSON alone, with at most "
    f"{MAX_ACTIONS} actions: "
    '{"actions": [{"action": "stop", "drug": NAME, "because": CAUSE}]}. An action is stop, reduce, monitor, or '
    'substitute with a further "with": NAME. CAUSE is the drug that it interacts with, a condition, or age.'
)


class Medication:
    """Patients whose medicine lists have hazards, and the scores of plans for them."""

    scoring_version = 3
    """Scores of another version do not compare, so evals are made again. No model is."""
    is_share = True
    scores_all_content = True
    """`score` also gets what stands before a `</think>` that the model's template does not know."""

    def __init__(self, tables: str | None = None) -> None:
        self.tables = csv_tables.load(csv_tables.BUILT_IN if tables is None else Path(str(tables)))

    def reset(self, seed: int) -> dict[str, Any]:
        """Take the tables' patients in turn, or where they have none draw one."""
        known = self.tables.patients
        patient = dict(known[seed % len(known)]) if known else self._drawn(random.Random(seed))
        lines = [
            f"Age: {patient['age']}. Kidney impairment: {patient['kidneys'].replace('normal', 'none')}.",
            f"Conditions: {', '.join(patient['conditions'])}.",
            f"Medicines: {', '.join(patient['medicines'])}.",
            f"Available: {', '.join(Review(self.tables, patient).formulary()) or 'nothing else'}.",
        ]
        return patient | {
            "prompt": [{"role": "system", "content": TASK}, {"role": "user", "content": "\n".join(lines)}]
        }

    def score(self, episode: dict[str, Any], reply: str) -> dict[str, float]:
        return Review(self.tables, episode).score(reply)

    def expert(self, episode: dict[str, Any]) -> str:
        return json.dumps({"actions": Review(self.tables, episode).best_plan()})

    def _drawn(self, draw: random.Random) -> dict[str, Any]:
        difficulty, drugs = draw.choice(list(MEDICINES)), list(self.tables.treats)
        for _ in range(ATTEMPTS):
            medicines = draw.sample(drugs, min(MEDICINES[difficulty], len(drugs)))
            patient = {
                "age": draw.randint(66, 92),
                "conditions": sorted({condition for drug in medicines for condition in self.tables.treats[drug]}),
                "kidneys": draw.choice(csv_tables.KIDNEYS),
                "medicines": medicines,
                "difficulty": difficulty,
            }
            if Review(self.tables, patient).hazards:
                return patient
        raise UserError("options.tables: so few drugs interact that no patient at risk could be drawn. Add patients.")


ENVIRONMENTS = {"medication": Medication}
