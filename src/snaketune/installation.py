"""This very installation: where its files lie, and how to add to it."""

import json
import shlex
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

PACKAGE = Path(__file__).resolve().parent
BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parents[1]
"""The folder with Snakefile, rules, scripts, config and profiles: in the wheel, or the checkout itself."""


def pip_command(extra: str) -> str:
    """Return the command that installs an extra, from the folder, wheel or repository that pip recorded.

    The name `snaketune` on PyPI is not this project's, so pip needs its source.
    """
    try:
        origin = json.loads(metadata.distribution("snaketune").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    url = urlsplit(origin.get("url", "file:PATH/TO/THE/CLONE"))
    if url.scheme == "file" and "vcs_info" not in origin:
        editable = ["--editable"] * origin.get("dir_info", {}).get("editable", False)
        return shlex.join(["pip", "install", *editable, f"{url2pathname(url.path)}[{extra}]"])
    source = origin["url"]
    if vcs := origin.get("vcs_info"):
        source = f"{vcs['vcs']}+{source}@{vcs['commit_id']}"
    return shlex.join(["pip", "install", f"snaketune[{extra}] @ {source}"])
