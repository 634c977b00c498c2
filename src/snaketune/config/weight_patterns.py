"""The patterns of a model's `train_only`, which name some of its weights."""

import re
from typing import Annotated

from pydantic import AfterValidator

from snaketune.config.section import Names, reject

FROM_THE_END = re.compile(r"(?<=\.)-(\d+)")


def matcher(pattern: str, layers: int) -> re.Pattern[str]:
    """Compile a pattern for `fullmatch`. It takes whole parts of a dotted name, and `.-1` is the last of `layers`."""
    numbered = FROM_THE_END.sub(lambda found: str(layers - int(found[1])), pattern)
    return re.compile(rf"(?:.*\.)?(?:{numbered})(?:\..*)?")


def _checked(patterns: list[str]) -> list[str]:
    for at, pattern in enumerate(patterns):
        try:
            re.compile(pattern)
            matcher(pattern, 0)
        except re.error as error:
            reject([((at,), f"'{pattern}' is not a regular expression: {error.msg}. Mend it.")])
    return sorted(set(patterns))


WeightPatterns = Annotated[Names, AfterValidator(_checked)]
