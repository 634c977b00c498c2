"""What a frozen vision encoder made of each image, on disk, for every run and eval of this workspace.

A folder is named by the encoder's weights, its precision and the processor's settings, and a file by its image.
"""

import os
import pickle
import shutil
import uuid
from typing import Any

import torch

from snaketune.system.files import ENCODED_IMAGES
from snaketune.terminal import say

SPARE_BYTES = 5_000_000_000
SPARE_SHARE = 0.05
"""The cache leaves this much of a disk, or this share if that is more, to checkpoints and results."""


class EncodingCache:
    def __init__(self, key: str) -> None:
        self.folder, self.is_full = ENCODED_IMAGES / key, False

    def get(self, name: str) -> dict[str, Any] | None:
        try:
            return torch.load(self.folder / f"{name}.pt", "cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):  # it is encoded again
            return None

    def put(self, name: str, entry: dict[str, Any]) -> None:
        """Store an image's entry in one step, since other ranks and stages read the folder."""
        if self.is_full:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        disk = shutil.disk_usage(self.folder)
        if disk.free < max(SPARE_BYTES, SPARE_SHARE * disk.total):
            self.is_full = True
            say(f"warning: the disk of {ENCODED_IMAGES} is nearly full, so further images are encoded at each use")
            return
        with (draft := self.folder / f".{uuid.uuid4().hex}").open("wb") as file:
            torch.save(entry, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.folder / f"{name}.pt")
