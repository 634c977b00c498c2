"""Runs the checks that apply to a dataset, and gives each suspect row one entry."""

import re
from pathlib import Path
from typing import Any

from snaketune.audit import conflicts, wrong_labels
from snaketune.audit.rows import Finding, audit_rows
from snaketune.data.images.summary import has_images
from snaketune.models.resolved import ResolvedModel
from snaketune.terminal import say

LABEL, CONFLICT, LOSS = "label", "conflict", "loss"


def audit(folder: Path, shares_prompts: bool, model: ResolvedModel | None) -> dict[str, list[dict[str, Any]]]:
    """Return the entries of each check that applies, worst first. Checks that find one row share its entry.

    `shares_prompts` says that one prompt is meant to have many replies.
    """
    found: dict[str, list[Finding]] = {}
    are_labels = wrong_labels.has_labels(folder)
    if are_labels and has_images(folder):
        say("the labels may depend on the images, so no classifier of text checks them")
    elif are_labels:
        found[LABEL] = wrong_labels.find(folder)
    else:
        say("the replies are not labels, so no classifier checks them")
    if shares_prompts:
        say("with `split: {by: row}` one prompt is meant to have many replies, so those are not listed")
    else:
        found[CONFLICT] = conflicts.find(folder, are_labels)
    if model:
        from snaketune.audit import losses

        found[LOSS] = losses.find(folder, model)
    return _entries(folder, found)


def _entries(folder: Path, found: dict[str, list[Finding]]) -> dict[str, list[dict[str, Any]]]:
    wanted = {finding.number for findings in found.values() for finding in findings}
    entries: dict[int, dict[str, Any]] = {
        each.number: _located(each.place)
        | {"split": each.split, "checks": [], "reason": "", "prompt": each.prompt, "reply": each.reply}
        for each in audit_rows(folder)
        if each.number in wanted
    }
    listed: dict[str, list[dict[str, Any]]] = {check: [] for check in found}
    for check, findings in found.items():
        for finding in findings:
            entry = entries[finding.number]
            listed[check].append(entry)
            entry["checks"].append(check)
            entry |= {"reason": "; ".join(filter(None, [entry["reason"], finding.reason]))} | finding.details
    return listed


def _located(place: str) -> dict[str, Any]:
    """Take a place apart. In a format without lines, `line` counts rows; a document or an episode has none."""
    parts = re.fullmatch(r"(.*):(?:row )?(\d+)", place)
    return {"file": parts[1], "line": int(parts[2])} if parts else {"file": place, "line": None}
