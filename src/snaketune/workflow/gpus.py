"""Gives each job on one machine its own cards. Snakemake counts them, but never says which."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack

from snaketune.build.graph import Stage
from snaketune.errors import UserError
from snaketune.system import locks
from snaketune.terminal import count, say

VISIBLE = "CUDA_VISIBLE_DEVICES"


def present() -> list[str]:
    if VISIBLE in os.environ:
        return [card.strip() for card in os.environ[VISIBLE].split(",") if card.strip() not in ("", "-1")]
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    return [str(number) for number in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def require(stage: Stage, cards: list[str]) -> None:
    if cards and stage.gpus > len(cards):
        raise UserError(
            f"{stage.id} asks for {stage.gpus} GPUs, but this machine shows {count(len(cards), 'card')}. "
            "Lower its `resources.gpu`."
        )


def take(stage: Stage) -> list[ExitStack]:
    """Hides every other card from this process. The cards are its own until the returned locks are closed."""
    cards = present() if stage.gpus else []
    if stage.gpus and "SLURM_JOB_ID" in os.environ and len(cards) == stage.gpus:
        return []  # the cluster chose them, and numbers every job's cards from 0
    require(stage, cards)
    waited, folder = False, locks.LOCKS / "cards" / socket.gethostname()
    while True:
        with locks.hold("cards", "another job is choosing its cards", seconds=60):
            held: dict[str, ExitStack] = {}
            for card in cards:
                if len(held) < stage.gpus and (lock := locks.attempt(folder / card.replace("/", "-"))):
                    held[card] = lock
            if len(held) == min(stage.gpus, len(cards)):
                os.environ[VISIBLE] = ",".join(held)
                if held:
                    say(f"on card {', '.join(held)}")
                return list(held.values())
            for lock in held.values():
                lock.close()
        if not waited:
            say("waiting for a free card")
        waited = True
        time.sleep(1)
