"""What the user adds to a job: secrets and packages."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

from snaketune.errors import UserError

PACKAGE = re.compile(r"([A-Za-z0-9][\w.-]*)(\[[\w,. -]*\])?\s*([<>=!~]=?.+|@\s*(?:git\+)?https://.+)?")


def secrets(given: Sequence[str]) -> dict[str, str]:
    """Read each --secret: NAME, for this shell's variable, or NAME=VALUE. No message holds a value."""
    found = {}
    for name, has_value, value in (each.partition("=") for each in given):
        if not re.fullmatch(r"[A-Z_][A-Za-z0-9_]*", name):
            raise UserError("--secret: give a variable's name, such as WANDB_API_KEY, or NAME=VALUE.")
        if name.startswith("SNAKETUNE_") or name == "PYTHONPATH":
            raise UserError(f"--secret: the job sets {name} itself. Leave it out.")
        found[name] = value if has_value else os.environ.get(name, "")
        if not found[name]:
            raise UserError(f"--secret: {name} has no value. Export it in this shell first.")
    return found


def packages(given: Sequence[str]) -> list[str]:
    """Read each --with. One that is named with no version gets the version that is installed here, if any is."""
    found = []
    for each in given:
        if not (match := PACKAGE.fullmatch(each.strip())) or match[1].endswith((".whl", ".txt", ".tar.gz")):
            raise UserError(f"--with: '{each}' is no package that a job can get. Write it as sympy or 'sympy>=1.13'.")
        version = ""
        with suppress(metadata.PackageNotFoundError):
            version = "" if match[3] else f"=={metadata.version(match[1]).partition('+')[0]}"
        found.append(match[0] + version)
    return found


def name_of(requirement: str) -> str:
    """Return a requirement's package, in pip's normal spelling."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()
