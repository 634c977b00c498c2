"""How to add to this very installation. The name `snaketune` on PyPI is not this project's, so pip needs its source."""

import json
import shlex
from importlib import metadata
from urllib.parse import urlsplit
from urllib.request import url2pathname


def pip_command(extra: str) -> str:
    """Return the command that installs an extra, from the folder, wheel or repository that pip recorded."""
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
