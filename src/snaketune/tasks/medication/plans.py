"""Judges a plan for one patient, and finds a good one."""

import json
from itertools import combinations
from typing import Any

from snaketune.rollouts.trajectory import without_reasoning
from snaketune.tasks.medication.tables import Tables

Action = dict[str, str]

PARTS = ("format_schema", "clinical_safety", "process_grounding", "anti_hack")
MAX_ACTIONS = 3
RISK_LEFT = {"stop": 0.0, "substitute": 0.0, "reduce": 0.6, "monitor": 0.8}
"""Of a drug's hazards. Monitoring reaches only the one that it cites."""
OLD = 65
ROUNDING = 1e-9


class Review:
    """One patient's hazards, and what a plan does about them."""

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
        """Score a plan. Every part is a share of `clinical_safety`, so that none can be earned in its place.

        A padded reply keeps that part alone: 0.45 of its safety under the recipe's weights, where the expert has all.
        """
        try:
            plan = json.loads(without_reasoning(reply))
        except (ValueError, RecursionError):
            plan = None
        listed = plan.get("actions") if isinstance(plan, dict) else None
        if not isinstance(listed, list):
            return dict.fromkeys(PARTS, 0.0)
        written = list(filter(_is_action, listed))
        actions = [{key: value.strip().casefold() for key, value in each.items()} for each in written]
        safety = self.safety([action for action in actions[:MAX_ACTIONS] if self._is_real(action)])
        paid = safety if _says_only(reply, written) and self._is_lean(actions) else 0.0
        grounded = sum(_cited(action) in self.hazards for action in actions) / len(actions) if actions else 1.0
        return dict(zip(PARTS, (paid, safety, paid * grounded, paid * self._is_measured(actions)), strict=True))

    def _is_lean(self, actions: list[Action]) -> bool:
        """Each action has a drug of its own and a cause that exists, and the plan is less safe without it."""
        if len(actions) > min(MAX_ACTIONS, len({action["drug"] for action in actions})):
            return False
        causes = {"age", "ckd", *self.states, *self.tables.treats, *(state for _, state, _ in self.tables.rules)}
        causes.update(*self.tables.treats.values())
        if not all(self._is_real(action) and action["because"] in causes for action in actions):
            return False
        without = ([other for other in actions if other is not action] for action in actions)
        return all(self.safety(fewer) < self.safety(actions) - ROUNDING for fewer in without)

    def _is_real(self, action: Action) -> bool:
        substitute = action.get("with")
        known = substitute is None or (substitute in self.tables.treats and substitute not in self.medicines)
        return known and action["drug"] in self.medicines

    def _is_measured(self, actions: list[Action]) -> bool:
        return 2 * sum(action["action"] == "stop" for action in actions) <= len(self.medicines)

    def safety(self, actions: list[Action]) -> float:
        """Return the share of the risk that goes, or 0 if a condition that was treated no longer is."""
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
        """Offer, for each condition whose drug is part of a hazard, the first other drug with no rule against it."""
        barred = {*self.medicines, *(drug for drug, state, _ in self.tables.rules if state in self.states)}
        risky = [drug for drug in self.medicines if any(drug in hazard for hazard in self.hazards)]
        offers = [
            [drug for drug, treats in self.tables.treats.items() if condition in treats and drug not in barred]
            for condition in sorted(self._treated(risky))
        ]
        return list(dict.fromkeys(drugs[0] for drugs in offers if drugs))

    def best_plan(self) -> list[Action]:
        """Make a plan greedily: add whichever action lowers the risk most, until none does."""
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


def _says_only(reply: str, actions: list[Action]) -> bool:
    """Whether the reply holds these actions and nothing else, laid out no more widely than with an indent of 4.

    It goes by the text, since parsing hides a repeated key.
    """
    widest = json.dumps({"actions": actions}, indent=4)
    trimmed = all(value == value.strip() for action in actions for value in action.values())
    return trimmed and len(reply) <= len(widest) and len("".join(reply.split())) <= len("".join(widest.split()))


def _is_action(given: Any) -> bool:
    if not isinstance(given, dict) or not all(isinstance(value, str) for value in given.values()):
        return False
    kind = given.get("action", "").strip().casefold()
    return kind in RISK_LEFT and given.keys() == {"action", "drug", "because", *(["with"] * (kind == "substitute"))}
