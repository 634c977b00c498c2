"""What a format's reader is given: one file, and how the dataset wants it read."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import pyzstd

from snaketune.errors import UserError

IsHeader = Callable[[list[str]], bool]
Note = Callable[[str], None]
LONG_WINDOWS = {pyzstd.DParameter.windowLogMax: 31}
"""As `zstd --long=31` writes."""
OPENERS: dict[str, Any] = {".gz": gzip.open, ".zst": partial(pyzstd.open, level_or_option=LONG_WINDOWS)}


@dataclass(frozen=True)
class SourceFile:
    name: str
    """As the user knows it, for messages."""
    path: Path
    is_header: IsHeader
    """Tells whether a table's line holds the names of columns that the caller can use."""
    note: Note
    """Tells the user something that is no fault."""
    format: str | None = None
    """The dataset's `format:`, if it is set."""
    encoding: str = "utf-8"
    sheet: str | None = None
    whole: bool = False
    """Keep a table's empty rows and unnamed columns, so that it can be written back."""

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """Open the file as text, compressed or not. A fault in decoding it, at any point, becomes a `UserError`."""
        opener = OPENERS.get(ending := Path(self.name).suffix.lower(), open)
        try:
            with opener(self.path, "rt", encoding="utf-8-sig" if self.encoding == "utf-8" else self.encoding) as text:
                yield text
        except UnicodeError:
            raise UserError(
                f"{self.name}: not {self.encoding} text. Save it as UTF-8, or give the dataset its `encoding:` "
                "(Excel's plain CSV is usually cp1252, and its Unicode text utf-16)."
            ) from None
        except (gzip.BadGzipFile, pyzstd.ZstdError, EOFError, zlib.error) as error:
            raise UserError(f"{self.name}: not a whole {ending} file ({error}). Copy or compress it again.") from None
