"""Names of things on the Hugging Face Hub."""

import re
from dataclasses import dataclass
from pathlib import Path

DATASET = re.compile(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:pr|convert)/\w+|[^/]+))?(?:/(.*))?")
MODEL = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?")
ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class HubRef:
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
    match = DATASET.fullmatch(source)
    return HubRef("dataset", match[1], match[2] or "main", (match[3] or "").strip("/"), subset or "") if match else None


def hub_model(base: str) -> HubRef | None:
    """None if `base` is a folder. As in transformers, a folder that exists wins over a Hub name."""
    match = MODEL.fullmatch(base)
    return HubRef("model", match[1], match[2] or "main") if match and not Path(base).is_dir() else None
