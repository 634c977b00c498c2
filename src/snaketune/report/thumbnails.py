"""Small copies of the rows' images, inside the page, up to a limit on its size."""

from functools import cache

from snaketune.data.images import files, pixels

SIDE = 112
IN_A_ROW = 4
MOST_BYTES = 2_000_000
"""Of all thumbnails on a page. Later rows go without."""


class Thumbnails:
    def __init__(self) -> None:
        self.room = MOST_BYTES
        self._made = cache(lambda name: pixels.thumbnail(files.read(name), SIDE))

    def __call__(self, names: list[str]) -> list[str]:
        """Return the data URIs of a row's first images, as far as there is room."""
        found = []
        for name in names[:IN_A_ROW]:
            if self.room > 0:
                self.room -= len(uri := self._made(name))
                found += [uri] * (self.room >= 0)
        return found
