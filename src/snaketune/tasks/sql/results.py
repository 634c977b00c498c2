"""The rules by which two queries' results are the same: Spider's and BIRD's.

A value is kept as a 64-bit hash, so a result takes 8 bytes a cell however long its texts are.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

Row = Sequence[int]
Column = Sequence[int]


def hashed(row: tuple[Any, ...]) -> Row:
    """Return a hash for each value. As in Python, and so in both evaluators, 1.0 is 1 and neither is '1'."""
    return array("q", map(_hash, row))


def _hash(value: Any) -> int:
    if isinstance(value, str):
        return hash(b"t" + value.encode(errors="ignore"))  # Spider's evaluator drops bytes that are not UTF-8
    # By its spelling, since the hash of a number is no hash: -1 has that of -2.
    return hash(repr(int(value) if isinstance(value, float) and value.is_integer() else value))


def same_for_bird(gold: list[Row], rows: Iterable[Row]) -> bool:
    """Compare as sets of rows. It stops reading at the first row that the gold result lacks."""
    wanted, seen = {hash(tuple(row)) for row in gold}, set()
    for row in rows:
        if (found := hash(tuple(row))) not in wanted:
            return False
        seen.add(found)
    return seen == wanted


def same_for_spider(gold: list[Row], rows: Iterable[Row], ordered: bool) -> bool:
    """Compare as bags of rows, or as lists if `ordered`, in any order of columns. It reads one row too many at most."""
    ours: list[Row] = []
    for row in islice(rows, len(gold) + 1):
        if len(ours) == len(gold) or len(row) != len(gold[0]):
            return False
        ours.append(row)
    if len(ours) != len(gold) or ours == gold:
        return ours == gold
    tables: list[list[Column]] = [
        [array("q", (row[at] for row in side)) for at in range(len(gold[0]))] for side in (gold, ours)
    ]
    if ordered:
        return Counter(hash(tuple(each)) for each in tables[0]) == Counter(hash(tuple(each)) for each in tables[1])
    gold_sums, our_sums = ([hash(sum(column)) for column in table] for table in tables)
    return _same_in_some_order(tables[0], tables[1], gold_sums, our_sums)


def _same_in_some_order(gold: list[Column], ours: list[Column], gold_marks: list[int], our_marks: list[int]) -> bool:
    """Return whether the columns can be paired, each with one of the same mark, so that the bags of rows are equal.

    Trying every order takes n! steps. Colour refinement, as for graphs, nearly always leaves one order to try.
    """
    kinds = 0
    while True:
        if sorted(gold_marks) != sorted(our_marks):
            return False
        if _bag(gold, gold_marks) == _bag(ours, our_marks):
            return True
        if len(set(gold_marks)) in (kinds, len(gold)):
            break
        kinds = len(set(gold_marks))
        gold_marks, our_marks = _refined(gold, gold_marks), _refined(ours, our_marks)
    alike = Counter(gold_marks)
    first = next((at for at, mark in enumerate(gold_marks) if alike[mark] > 1), None)
    if first is None:
        return False
    partners = {hash(tuple(ours[at])): at for at, mark in enumerate(our_marks) if mark == gold_marks[first]}
    return any(
        _same_in_some_order(gold, ours, _singled_out(gold_marks, first), _singled_out(our_marks, at))
        for at in partners.values()
    )


def _refined(columns: list[Column], marks: list[int]) -> list[int]:
    """Mark each column by its values and the rows that they stand in, whatever the order of rows and columns."""
    rows = [hash(tuple(sorted(zip(marks, row, strict=True)))) for row in zip(*columns, strict=True)]
    pairs = (tuple(sorted(zip(rows, column, strict=True))) for column in columns)
    return [hash(each) for each in zip(marks, map(hash, pairs), strict=True)]


def _bag(columns: list[Column], marks: list[int]) -> list[int]:
    order = sorted(range(len(columns)), key=marks.__getitem__)
    return sorted(map(hash, zip(*(columns[at] for at in order), strict=True)))


def _singled_out(marks: list[int], chosen: int) -> list[int]:
    return [hash((mark, at == chosen)) for at, mark in enumerate(marks)]
