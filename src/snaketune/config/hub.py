"""Names of things on the Hugging Face Hub."""

import re
from dataclasses import dataclass
from pathlib import Path

DATASET = re.compile(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:pr|convert)/\w+|[^/]+))?(?:/(.*))?")
MODEL = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?")
ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class HubRef:
    """A model or dataset on the Hub, at a revision."""

    kind: str
    repo: str
    revision: str = "main"
    part: str = ""
    """A file, glob, folder or split of a dataset repo."""
    subset: str = ""

    @property
    def pin(self) -> str:
        """The name under which the commit is recorded."""
        return f"{self.kind}s/{self.repo}@{self.revision}"


def hub_dataset(source: str, subset: str | None = None) -> HubRef | None:
    """Parse an `hf://datasets/` source. Return None for any other."""
    match = DATASET.fullmatch(source)
    return HubRef("dataset", match[1], match[2] or "main", (match[3] or "").strip("/"), subset or "") if match else None


def hub_model(base: str) -> HubRef | None:
    """Parse a Hub model's name. Return None for a folder: as in transformers, one that exists wins."""
    match = MODEL.fullmatch(base)
    return HubRef("model", match[1], match[2] or "main") if match and not Path(base).is_dir() else None
