"""What the results of each kind's earlier versions lack: whether they are made again, or only get a notice."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from snaketune.build import stamps
from snaketune.build.keys import Feature, Identity
from snaketune.build.stamps import Stamp
from snaketune.config import Config
from snaketune.system.files import RESULTS, read_json

HELD_SINCE: dict[Feature, int] = {"trivial scores": 3, "leaked rows": 4, "prompt and decoding": 2}
"""The first version that has each: of evals for the first two, and of GGUF files for the last."""
WINDOWS_SINCE = 3
"""The version of tokens from which a window of plain text is a row."""
PROMPT_SINCE = 3
"""The first version of releases whose exports carry the prompt and decoding that were measured."""
CLASSICAL_SINCE = 5
"""The first version of evals that have a `classical` score."""


def predates_classical(folder: Path) -> bool:
    """Return whether a stored eval has no such score, so that the rows behind one need not be in its key."""
    return (stamp := stamps.read(folder)) is not None and stamp["version"] < CLASSICAL_SINCE


def is_lacking(folder: Path, stamp: Stamp, identity: Identity) -> bool:
    """Return whether a result lacks something that a later stage now reads of it."""
    lacking = {feature for feature in identity.must_hold if stamp["version"] < HELD_SINCE[feature]}
    if lacking != {"leaked rows"}:
        return bool(lacking)
    with suppress(OSError, ValueError):  # a damaged result is made again in any case
        return any(warning.startswith("leak:") for warning in read_json(folder / "summary.json").get("warnings", ()))
    return False


def notices(config: Config) -> list[str]:
    """List the results that stay current, but are worth making again."""
    return [*_texts_as_one_row(config), *filter(None, map(lacks_prompt, config.releases))]


def lacks_prompt(release: str) -> str:
    """Say so if a stored release lacks its prompt. It is not exported again unasked, since that may push it."""
    if (stamp := stamps.read(RESULTS / "releases" / release)) is None or stamp["version"] >= PROMPT_SINCE:
        return ""
    return (
        f"releases/{release} was exported without the system message and decoding that it was scored with. "
        f"To export it again, with no training: snaketune run --force releases/{release}"
    )


def _texts_as_one_row(config: Config) -> Iterator[str]:
    """Name the stored tokens in which all windows of a text are one row, and so share a step."""
    for stage, model in {config.tokens_of(name): each for name, each in config.models.items() if each.data}.items():
        if (stamp := stamps.read(RESULTS / stage)) and stamp["version"] < WINDOWS_SINCE:
            with suppress(FileNotFoundError):  # such a stage is stale
                shapes = (read_json(RESULTS / "datasets" / name / "summary.json")["shapes"] for name in model.data)
                if read_json(RESULTS / stage / "summary.json")["train"]["cut"] and any("text" in s for s in shapes):
                    yield (
                        f"{stage} counts a long text as one row, so an epoch has too few steps. "
                        f"To train on a row for each window: snaketune run --force {stage}"
                    )
