"""Tokenized rows on disk: flat little-endian arrays, read through a memory map.

A split with images also lists them in `SPLIT.images`. The id of an image's first token then counts its line there.
"""

import json
from contextlib import ExitStack
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from snaketune.data.records import Row
from snaketune.tokens import image_ids
from snaketune.tokens.encoding import Sequence

ARRAYS = {"ids": "<u4", "trained": "u1", "sequence_ends": "<i8", "row_ends": "<i8", "copies": "<u4"}


class Tokens(NamedTuple):
    """One sequence. `trained[i]` says whether token i is predicted from those before it."""

    ids: np.ndarray
    trained: np.ndarray

    @classmethod
    def from_sequence(cls, sequence: Sequence) -> Self:
        return cls(np.array(sequence.ids, dtype=ARRAYS["ids"]), np.frombuffer(sequence.trained, dtype=np.uint8))

    @classmethod
    def joined(cls, prompt: list[int], reply: list[int]) -> Self:
        """Join a prompt and a reply, of which only the reply is trained."""
        return cls.from_sequence(Sequence(prompt + reply, b"\0" * len(prompt) + b"\1" * len(reply)))


class RowWriter(ExitStack):
    """The open files of one split's tokens."""

    def __init__(self, folder: Path, split: str) -> None:
        super().__init__()
        self.files = {name: self.enter_context((folder / f"{split}.{name}").open("wb")) for name in ARRAYS}
        self.folder, self.split, self.tokens, self.sequences = folder, split, 0, 0
        self.images: dict[str, int] = {}

    def add_details(self, place: str, details: Row) -> None:
        """Write what the method needs beside a row's tokens, and the row's place.

        Places stand apart, and out of a model's key, since moving a row in its file teaches nothing new.
        """
        if "details" not in self.files:
            for name, file in (("details", f"{self.split}.details"), ("places", f"places.{self.split}")):
                self.files[name] = self.enter_context((self.folder / file).open("wb"))
        self.files["details"].write(f"{json.dumps(details)}\n".encode())
        self.files["places"].write(f"{place}\n".encode())

    def add(self, sequences: list[Sequence]) -> None:
        for ids, trained in sequences:
            self.tokens += len(ids)
            stored = np.array(ids, dtype=ARRAYS["ids"])
            if names := image_ids.names_in(stored):
                stored[stored > image_ids.IMAGE] = [image_ids.IMAGE + self._line_of(name) for name in names]
            self.files["ids"].write(stored.tobytes())
            self.files["trained"].write(trained)
            self.files["sequence_ends"].write(self.tokens.to_bytes(8, "little"))
        self.sequences += len(sequences)
        self.files["row_ends"].write(self.sequences.to_bytes(8, "little"))

    def _line_of(self, name: str) -> int:
        if "images" not in self.files:
            self.files["images"] = self.enter_context((self.folder / f"{self.split}.images").open("wb"))
        if name not in self.images:
            self.images[name] = len(self.images) + 1
            self.files["images"].write(f"{name}\n".encode())
        return self.images[name]

    def set_copies(self, copies: np.ndarray) -> None:
        """Write how often each row occurs in an epoch."""
        self.files["copies"].write(copies.astype(ARRAYS["copies"]).tobytes())


class TokenRows:
    """One split's tokenized rows. A row is one sequence, or several where its template or length demands it."""

    def __init__(self, folder: Path, split: str) -> None:
        def read(name: str) -> np.ndarray:
            path = folder / f"{split}.{name}"
            return np.asarray(np.memmap(path, ARRAYS[name], "r")) if path.stat().st_size else np.zeros(0, ARRAYS[name])

        self._lines = cache(lambda name: (folder / name).read_bytes().splitlines())
        self.split = split
        self.ids, self.trained, self.copies = read("ids"), read("trained"), read("copies")
        self.sequence_bounds = np.concatenate(([0], read("sequence_ends")))
        self.row_bounds = np.concatenate(([0], read("row_ends")))
        self.images = listed.read_text().split() if (listed := folder / f"{split}.images").exists() else []
        self._image_ids = np.array([image_ids.IMAGE, *map(image_ids.id_of, self.images)], ARRAYS["ids"])

    def __len__(self) -> int:
        return len(self.row_bounds) - 1

    def __getitem__(self, row: int) -> list[Tokens]:
        bounds = self.sequence_bounds[self.row_bounds[row] : self.row_bounds[row + 1] + 1].tolist()
        return [Tokens(self._own(self.ids[a:b]), self.trained[a:b]) for a, b in zip(bounds, bounds[1:], strict=False)]

    def _own(self, stored: np.ndarray) -> np.ndarray:
        """Give images the ids that they have in this process."""
        if not self.images:
            return stored
        ids, first = stored.copy(), stored > image_ids.IMAGE
        ids[first] = self._image_ids[stored[first] - image_ids.IMAGE]
        return ids

    @property
    def largest_id(self) -> int:
        """Of the tokens of text."""
        return int(self.ids.max(where=self.ids < image_ids.IMAGE, initial=0) if self.images else self.ids.max())

    def with_images(self) -> list[Tokens]:
        """Return the first sequence that has an image, if any has."""
        sequences = (each for row in range(len(self) if self.images else 0) for each in self[row])
        return list(islice((each for each in sequences if image_ids.has_any(each.ids)), 1))

    def details(self, row: int) -> Row:
        return json.loads(self._lines(f"{self.split}.details")[row])

    def place(self, row: int) -> str:
        return self._lines(f"places.{self.split}")[row].decode()

    @property
    def lengths(self) -> np.ndarray:
        """The length of each sequence."""
        return np.diff(self.sequence_bounds)


def held_out(folder: Path) -> TokenRows:
    """Open the rows that training may look at: the validation rows, or for want of them the test rows."""
    return TokenRows(folder, "validation" if (folder / "validation.ids").exists() else "test")
