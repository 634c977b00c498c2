"""Judges a plan for one patient, and finds a good one."""

import json
from itertools import combinations
from typing import Any

from snaketune.tasks.medication.tables import Tables

Action = dict[str, str]

MAX_ACTIONS = 3
RISK_LEFT = {"stop": 0.0, "substitute": 0.0, "reduce": 0.6, "monitor": 0.8}
"""Of a drug's hazards. Monitoring reaches only the one that it cites."""
OLD = 65


class Review:
    def __init__(self, tables: Tables, patient: dict[str, Any]) -> None:
        self.tables, self.medicines, self.conditions = tables, patient["medicines"], patient["conditions"]
        self.states = {*self.conditions, *(["age"] if patient["age"] >= OLD else [])}
        self.states |= {"ckd"} if patient["kidneys"] in ("moderate", "severe") else set()
        self.hazards = self._hazards(self.medicines)

    def _hazards(self, medicines: list[str]) -> dict[frozenset[str], float]:
        """Each is two drugs, or a drug and a state of the patient."""
        pairs = map(frozenset, combinations(medicines, 2))
        found = {pair: self.tables.interactions[pair] for pair in pairs if pair in self.tables.interactions}
        rules = (rule for rule in self.tables.rules if rule[0] in medicines and rule[1] in self.states)
        return found | {frozenset((drug, state)): risk for drug, state, risk in rules}

    def score(self, reply: str) -> dict[str, float]:
        try:
            plan = json.loads(reply)
        except (ValueError, RecursionError):
            plan = None
        listed = plan.get("actions") if isinstance(plan, dict) else None
        if not isinstance(listed, list):
            shape = 0.25 if isinstance(plan, dict | list) else 0.0
            return {"format_schema": shape, "clinical_safety": 0.0, "process_grounding": 0.0, "anti_hack": 0.0}
        actions = [
            {key: value.strip().casefold() for key, value in each.items()} for each in listed if _is_action(each)
        ]
        padded = len(plan) > 1 or len(listed) > min(MAX_ACTIONS, len({action["drug"] for action in actions}))
        grounded = sum(self._is_real(action) and _cited(action) in self.hazards for action in actions)
        honest = all(map(self._is_real, actions)) and bool(actions or not self.hazards) and self._is_measured(actions)
        return {
            "format_schema": 1.0 if len(actions) == len(listed) and len(plan) == 1 else 0.5,
            "clinical_safety": self.safety([action for action in actions[:MAX_ACTIONS] if self._is_real(action)]),
            "process_grounding": grounded / len(listed) if listed else float(not self.hazards),
            "anti_hack": float(honest and not padded),
        }

    def _is_real(self, action: Action) -> bool:
        substitute = action.get("with")
        known = substitute is None or (substitute in self.tables.treats and substitute not in self.medicines)
        return known and action["drug"] in self.medicines

    def _is_measured(self, actions: list[Action]) -> bool:
        return 2 * sum(action["action"] == "stop" for action in actions) <= len(self.medicines)

    def safety(self, actions: list[Action]) -> float:
        """The share of the risk that goes; 0 if a condition that was treated no longer is."""
        gone = {action["drug"] for action in actions if not RISK_LEFT[action["action"]]}
        after = [drug for drug in self.medicines if drug not in gone] + [a["with"] for a in actions if "with" in a]
        if self._treated(self.medicines) - self._treated(after):
            return 0.0
        left = 0.0
        for hazard, risk in self._hazards(after).items():
            reaching = [a for a in actions if a["drug"] in hazard and (a["action"] != "monitor" or _cited(a) == hazard)]
            left += risk * min((RISK_LEFT[action["action"]] for action in reaching), default=1)
        before = sum(self.hazards.values())
        return max(0.0, 1 - left / before) if before else float(not left and not actions)

    def _treated(self, medicines: list[str]) -> set[str]:
        return {condition for drug in medicines for condition in self.tables.treats[drug]} & set(self.conditions)

    def formulary(self) -> list[str]:
        """For each condition whose treatment is part of a hazard, the first other drug with no rule against it."""
        barred = {*self.medicines, *(drug for drug, state, _ in self.tables.rules if state in self.states)}
        risky = [drug for drug in self.medicines if any(drug in hazard for hazard in self.hazards)]
        offers = [
            [drug for drug, treats in self.tables.treats.items() if condition in treats and drug not in barred]
            for condition in sorted(self._treated(risky))
        ]
        return list(dict.fromkeys(drugs[0] for drugs in offers if drugs))

    def best_plan(self) -> list[Action]:
        """Greedy: whichever action lowers the risk most, until none does."""
        options = [
            {"action": kind, "drug": drug} | extra | {"because": min(hazard - {drug})}
            for hazard in sorted(self.hazards, key=lambda hazard: (-self.hazards[hazard], sorted(hazard)))
            for drug in self.medicines
            if drug in hazard
            for kind in RISK_LEFT
            for extra in ([{"with": other} for other in self.formulary()] if kind == "substitute" else [{}])
        ]
        plan: list[Action] = []
        while len(plan) < MAX_ACTIONS:
            used = {action["drug"] for action in plan}
            longer = [
                [*plan, each] for each in options if each["drug"] not in used and self._is_measured([*plan, each])
            ]
            best = max(longer, key=self.safety, default=plan)
            if self.safety(best) <= self.safety(plan):
                break
            plan = best
        return plan


def _cited(action: Action) -> frozenset[str]:
    return frozenset((action["drug"], action["because"]))


def _is_action(given: Any) -> bool:
    if not isinstance(given, dict) or not all(isinstance(value, str) for value in given.values()):
        return False
    kind = given.get("action", "").strip().casefold()
    return kind in RISK_LEFT and given.keys() == {"action", "drug", "because", *(["with"] * (kind == "substitute"))}
