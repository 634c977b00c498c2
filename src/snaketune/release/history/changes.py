"""Says in words how a version differs from the one before it."""

from snaketune.build import reasons
from snaketune.build.keys import Identity
from snaketune.release.history.trained_rows import TrainedRows
from snaketune.release.history.versions import Version

TOKENS = "the training tokens changed"


def between(old: Version, old_rows: TrainedRows, new: Version, new_rows: TrainedRows) -> list[str]:
    """List the changes to the training rows, the system message, and the model's settings and inputs."""
    found = _of_rows(old_rows, new_rows)
    found += ["the system message changed"] * (None not in (old.system, new.system) and old.system != new.system)
    if not old.made_from or not new.made_from:
        return [*found, "not known, since the model of one of the two is gone"]
    others = reasons.differences(old.made_from | {"imported": {}}, Identity(**new.made_from))
    return found + [words for words in others if words != TOKENS or not found] or ["it was trained again"]


def _of_rows(old: TrainedRows, new: TrainedRows) -> list[str]:
    if not (old.is_complete and new.is_complete) or old.pairs == new.pairs:
        return []
    before, after = old.inputs, new.inputs
    relabelled = {given for given, _ in old.pairs ^ new.pairs} & before & after
    counts = {"new": len(after - before), "gone": len(before - after), "relabelled": len(relabelled)}
    parts = ", ".join(f"{number:,} {words}" for words, number in counts.items() if number)
    return [f"training rows {len(old.pairs):,} -> {len(new.pairs):,} ({parts})"]
