"""What the user sees of a job. Everything else that the process prints goes to the job's log."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

SECONDS_BETWEEN_LINES = 10

_terminal: TextIO | None = None
_label = ""
_collected: list[str] | None = None


def divert_to_log(log: Path, label: str) -> None:
    """Send stdout and stderr, of C libraries and child processes too, to `log`; keep the terminal for `say`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    terminal = os.dup(_terminal.fileno() if _terminal else 2)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    speak_on(os.fdopen(terminal, "w", buffering=1, errors="replace"), label)


def speak_on(terminal: TextIO | None, label: str) -> None:
    """Have `say` write to this terminal too, with `label` before each message."""
    global _terminal, _label
    _terminal, _label = terminal, f"[{label}] "


def current() -> TextIO | None:
    """Return the terminal that was set aside, if one was."""
    return _terminal


def say(text: str) -> None:
    """Write one message to the terminal and the log. Of several training processes only the first speaks."""
    if os.environ.get("RANK", "0") != "0":
        return
    if _collected is not None:
        _collected.append(text)
        return
    for stream in filter(None, (_terminal, sys.stderr)):
        with suppress(OSError):  # a full disk or a closed terminal must not hide the message from the other
            print(f"{_label}{text}", file=stream, flush=True)


@contextmanager
def collected() -> Iterator[list[str]]:
    """Keep what is said in a list. A worker process has no terminal, and so hands that to its stage."""
    global _collected
    _collected = []
    try:
        yield _collected
    finally:
        _collected = None


class Progress:
    """A bar with the time left on a terminal; an occasional line anywhere else."""

    def __init__(self, task: str, total: int, done: int = 0, as_share: bool = False) -> None:
        from tqdm import tqdm

        stream = _terminal or sys.stderr
        self.task, self.total, self.done, self.first = task, total, done, done
        self.started = self.spoken = time.monotonic()
        self.bar, self.as_share = None, as_share
        if total > done and stream.isatty() and os.environ.get("RANK", "0") == "0":
            layout = (
                "{desc} {bar:24} "
                + ("{percentage:.0f}%" if as_share else "{n}/{total}")
                + "{postfix}, {remaining} left"
            )
            self.bar = tqdm(desc=_label + task, total=total, initial=done, file=stream, bar_format=layout, leave=False)

    def advance(self, count: int = 1, note: str = "") -> None:
        self.done += count
        now = time.monotonic()
        if self.bar is not None:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(count)
            if self.done >= self.total:
                self.bar.close()
        elif self.done > self.first and now - self.spoken >= SECONDS_BETWEEN_LINES:
            self.spoken = now
            left = round((now - self.started) / (self.done - self.first) * (self.total - self.done))
            part = f"{self.done / self.total:.0%}" if self.as_share else f"{self.done}/{self.total}"
            say(f"{self.task} {part}{note and ', ' + note}, {left // 60}:{left % 60:02d} left")


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lay rows out in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def count(number: int, noun: str) -> str:
    """Write a number with its noun: 1 row, 2,000 rows."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str], shown: int = 8) -> str:
    """List the first names, and count the rest."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def size(number_of_bytes: float) -> str:
    """Write a number of bytes in MB or GB."""
    return f"{number_of_bytes / 1e9:.1f} GB" if number_of_bytes >= 1e9 else f"{number_of_bytes / 1e6:.1f} MB"
