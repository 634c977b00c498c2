"""The medication environment's tables: CSV files in one folder, each recognised by its columns."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snaketune.data.formats import csv
from snaketune.data.formats.source_file import SourceFile
from snaketune.data.records import Record, fold
from snaketune.errors import UserError, nearest
from snaketune.terminal import say

BUILT_IN = Path(__file__).with_name("built_in")
COLUMNS = {
    "drugs": {"drug_id", "generic_name", "atc_class"},
    "interactions": {"drug_id_1", "drug_id_2", "base_risk_score"},
    "age rules": {"drug_id", "criterion_type", "condition"},
    "treatments": {"atc_prefix", "treats"},
    "patients": {"age", "conditions", "egfr_category", "medication_ids"},
}
RULE_RISKS = {"avoid": 0.5, "avoid_in_condition": 0.5, "dose_adjust": 0.3, "caution": 0.2}
KIDNEYS = ("normal", "mild", "moderate", "severe")


@dataclass(frozen=True)
class Tables:
    """What the CSV files say. Drugs go by their generic names, and all names are in lower case."""

    treats: dict[str, set[str]]
    """For every drug, the conditions that it treats."""
    interactions: dict[frozenset[str], float]
    rules: list[tuple[str, str, float]]
    """A drug, the condition in which it is risky or "age", and that risk."""
    patients: list[dict[str, Any]]


def load(folder: Path) -> Tables:
    """Read a folder's tables. One without `treatments` takes the built-in ones, which go by ATC class."""
    found = _read(folder)
    for kind in ("drugs", "interactions"):
        if not found[kind]:
            raise UserError(f"options.tables: {folder} has no CSV file of {kind}: {', '.join(sorted(COLUMNS[kind]))}.")
    names = {row["drug_id"]: row["generic_name"] for _, row, _ in found["drugs"]}
    treatments = [row for _, row, _ in found["treatments"] or _read(BUILT_IN)["treatments"]]
    treats = {
        row["generic_name"]: {each["treats"] for each in treatments if row["atc_class"].startswith(each["atc_prefix"])}
        for _, row, _ in found["drugs"]
    }

    def one_of(place: str, value: str, known: Any, noun: str) -> str:
        if value not in known:
            raise UserError(f"{place}: there is no {noun} '{value}'. {nearest(value, known)}")
        return value

    def drug(place: str, identity: str) -> str:
        if not identity:
            raise UserError(f"{place}: a drug's id is empty. Fill it in, or remove the row.")
        if identity not in names:
            name = names[identity] = identity.removeprefix("drug_")
            treats.setdefault(name, set())
            say(f"warning: {place}: no table of drugs has '{identity}', so it is taken to treat nothing")
        return names[identity]

    interactions = {
        frozenset(drug(place, row[key]) for key in ("drug_id_1", "drug_id_2")): _number(place, row, "base_risk_score")
        for place, row, _ in found["interactions"]
    }
    rules = [
        (
            drug(place, row["drug_id"]),
            row["condition"] or "age",
            RULE_RISKS[one_of(place, fold(row["criterion_type"]), RULE_RISKS, "criterion_type")],
        )
        for place, row, _ in found["age rules"]
    ]
    patients = [
        {
            "age": round(_number(place, row, "age")),
            "conditions": _items(row["conditions"]),
            "kidneys": one_of(place, row["egfr_category"], KIDNEYS, "eGFR_category"),
            "medicines": [drug(place, identity) for identity in _items(row["medication_ids"])],
            "difficulty": row.get("difficulty") or "unrated",
        }
        for place, row, _ in found["patients"]
    ]
    return Tables(treats, interactions, rules, patients)


def _read(folder: Path) -> dict[str, list[Record]]:
    def kind_of(cells: Any) -> str | None:
        return next((kind for kind, columns in COLUMNS.items() if columns <= set(map(fold, cells))), None)

    if not folder.is_dir():
        raise UserError(f"options.tables: there is no folder '{folder}'. Name the one that holds the CSV files.")
    found: dict[str, list[Record]] = {kind: [] for kind in COLUMNS}
    for file in sorted(path for path in folder.iterdir() if path.suffix.lower() == ".csv"):
        try:
            with file.open(encoding="utf-8-sig") as text:
                records = list(csv.records(text, SourceFile(str(file), file, lambda cells: bool(kind_of(cells)), say)))
        except UnicodeError:
            raise UserError(f"{file}: not UTF-8 text. Save it as CSV UTF-8.") from None
        if not records:
            raise UserError(f"{file}: has no rows. Fill it in, or remove it.")
        for place, row, fault in records:
            if fault or (kind := kind_of(row)) is None:
                tables = "; ".join(f"{name}: {', '.join(sorted(columns))}" for name, columns in COLUMNS.items())
                raise UserError(f"{place}: {fault or f'its columns are those of no table ({tables})'}. Mend the file.")
            found[kind].append(Record(place, {fold(key): value.strip().casefold() for key, value in row.items()}))
    return found


def _items(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.replace(",", ";").split(";")))))


def _number(place: str, row: dict[str, str], column: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(row[column].replace(",", "."))) < math.inf:
            return number
    raise UserError(f"{place}: {column} should be a number from 0 up, not '{row[column]}'.")
