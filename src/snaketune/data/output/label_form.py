"""Replies that are one label, or several."""

import ast
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from snaketune.config.output import AUTO, MAX_LABELS, Output
from snaketune.data.json_values import parse, text_of
from snaketune.data.output.form import Reply, ReplyForm
from snaketune.data.output.spec import OutputSpec, dumps
from snaketune.errors import BadRow, UserError, nearest
from snaketune.terminal import count, first_few

AS_A_LIST = 'write a JSON list, as in ["a", "b"]'


def fold_label(label: str) -> str:
    """Return a label without its case and spaces."""
    return "".join(unicodedata.normalize("NFC", label).casefold().split())


class LabelForm(ReplyForm):
    """A value is a list of labels, which has one unless there may be `several`."""

    def __init__(self, at: str, setting: Output) -> None:
        self.at, self.several, self.is_given = at, setting.several, setting.labels != AUTO
        self.order: dict[str, int] = {}
        self.spellings: dict[str, list[str]] = defaultdict(list)
        for index, label in enumerate(setting.labels if self.is_given else ()):
            self.order[label] = index
            self.spellings[fold_label(label)].append(label)
        self.trained = Counter[str]()
        self.respelt: dict[str, str] = {}
        """What rows have for a label of the config's list, where that is spelt otherwise."""

    def read(self, text: str) -> list[str]:
        return sorted({self._meant(label) for label in self._as_written(text)})

    def misfit(self, value: list[str]) -> BadRow | None:
        for label in (label for label in value if label not in self.order):
            if not self.is_given:
                return BadRow(f"no training row has the label '{label:.80}'")
            return BadRow("a label is not in `output.labels`", detail=f"'{label:.80}'. {nearest(label, self.order)}")
        return None

    def write(self, value: list[str]) -> str:
        return dumps(sorted(value, key=lambda label: self.order.get(label, MAX_LABELS))) if self.several else value[0]

    def settle(self, replies: Iterable[Reply]) -> OutputSpec:
        spelt: dict[str, dict[str, str]] = defaultdict(dict)  # each label's spellings, with their first places
        separators: dict[str, str] = {}
        for split, place, text in replies:
            labels = self._as_written(text)
            if len(labels) > 1 and as_list(text) is None:
                separators.setdefault(";" if ";" in text else ",", place)
            if split == "train":
                self.trained.update({self._meant(label) for label in labels})
            for label in labels:
                if split == "train" or self.is_given or fold_label(label) in spelt:
                    spelt[fold_label(label)].setdefault(label, place)
            if len(spelt) > MAX_LABELS:
                raise UserError(
                    f"{self.at}: by {place} the training rows have more than {MAX_LABELS:,} labels, which is the most. "
                    "Check that `columns.completion` names the labels' column. For free text, remove `output`."
                )
        if self.is_given:
            self.respelt = {x: self._meant(x) for alike in spelt.values() for x in alike if x not in self.order}
        else:
            self._require_clear(spelt.values(), separators)
            self.order = {label: index for index, label in enumerate(sorted(self.trained))}
        return OutputSpec(tuple(self.order), self.several)

    def findings(self) -> tuple[dict[str, Any], list[str]]:
        rows = {label: self.trained[label] for label in self.order}
        found = f"output: {'any' if self.several else 'one'} of {count(len(rows), 'label')}"
        if ranked := self.trained.most_common():
            (commonest, most), (rarest, fewest) = ranked[0], ranked[-1]
            found += f", from '{commonest}' ({count(most, 'training row')}) to '{rarest}' ({fewest:,})"
        lines = [found]
        if self.respelt:
            changes = [f"{written!r} as '{label}'" for written, label in self.respelt.items()]
            lines.append(f"labels that differ from the list in case or spaces are read by it: {first_few(changes)}")
        if self.trained and (absent := [label for label, times in rows.items() if not times]):
            lines.append(f"warning: no training row has these labels: {first_few(absent)}")
        if not self.is_given and (joined := next(filter(self._is_joined, rows), None)):
            fix = AS_A_LIST if self.several else "set `output: {several: true}`"
            lines.append(f"warning: '{joined}' is read as one label. If it is several, {fix}")
        elif not self.is_given and 2 * list(rows.values()).count(1) > max(len(rows), 10):
            lines.append("warning: most labels have one training row. If the replies are free text, remove `output`")
        return {"labels": rows, "several": self.several}, lines

    def _meant(self, label: str) -> str:
        """Return the label of the config's list that differs in no more than case and spaces, if just one does."""
        alike = self.spellings.get(fold_label(label), [])
        return alike[0] if len(alike) == 1 else label.strip()

    def _as_written(self, text: str) -> list[str]:
        listed = as_list(text)
        if self.several:
            return self._separated(text) if listed is None else listed
        if listed is not None and self._meant(text) not in self.order:
            raise BadRow("the reply is a list, and not one label", detail="set `several: true` in `output`")
        return [text]

    def _separated(self, text: str) -> list[str]:
        """Split text at commas or semicolons. A label may hold one too, so the config's list decides where it can."""
        marks = ("(?!)", ",", ";", "[,;]")  # the first matches nowhere
        readings = [list(filter(None, map(str.strip, re.split(mark, text)))) for mark in marks]
        known = {tuple(each) for each in readings if self.is_given and all(self._meant(x) in self.order for x in each)}
        if len(known) > 1 or not readings[-1] or (not self.is_given and "," in text and ";" in text):
            raise BadRow("it is not clear where the labels end", detail=f"'{text:.80}'; {AS_A_LIST}")
        if text.lstrip().startswith("[") and not known:
            raise BadRow("the reply is no list of labels", detail=f"'{text:.80}'; {AS_A_LIST}")
        return list(known.pop()) if known else readings[-1]

    def _is_joined(self, label: str) -> bool:
        parts = [part.strip() for part in re.split("[,;|\n]", label)]
        return len(parts) > 1 and all(part in self.order for part in parts)

    def _require_clear(self, spelt: Iterable[dict[str, str]], separators: dict[str, str]) -> None:
        """Stop unless the rows alone say what the labels are."""
        listing = "list the labels, as in  output: {labels: [billing, delivery]}"
        if clashes := [" and ".join(f"{x!r} ({at})" for x, at in each.items()) for each in spelt if len(each) > 1]:
            lines = "".join(f"\n  {clash}" for clash in clashes[:20]) + "\n  and more" * (len(clashes) > 20)
            raise UserError(
                f"{self.at}: some labels differ only in case or spaces:{lines}\n"
                f"Spell each in one way, or {listing}. Other spellings are then read as the list has them."
            )
        for mark, place in separators.items():
            held = [f"the label '{label}' holds one" for label in self.trained if mark in label]
            if doubt := held + [f"{at} has '{other}' for that" for other, at in separators.items() if other != mark]:
                raise UserError(
                    f"{self.at}: {place} has '{mark}' between labels, but {doubt[0]}, so it is not clear where labels "
                    f"end. In each row {AS_A_LIST}, or {listing}."
                )
        if len(self.trained) < (1 if self.several else 2):
            found = f"only the label '{next(iter(self.trained)):.80}'" if self.trained else "no label"
            raise UserError(f"{self.at}: the training rows have {found} for a reply. Add rows, or {listing}.")


def as_list(text: str) -> list[str] | None:
    """Read a list of labels, as JSON or as Python prints one. Return None for any other text."""
    if not (text := text.strip()).startswith("["):
        return None
    items = None
    for read in (parse, ast.literal_eval):
        with suppress(BadRow, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            items = read(text)
            break
    if not isinstance(items, list):
        return None
    if not all(isinstance(item, str | int | float) and str(item).strip() for item in items):
        raise BadRow("a label in the list is empty, or is not text", detail="for nested replies, use `output: json`")
    return [text_of(item, "") for item in items]
