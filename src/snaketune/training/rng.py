"""Each rank's random states in a checkpoint, in the files that transformers' `Trainer` has for them."""

import random
from pathlib import Path

import numpy as np
import torch
from transformers import TrainingArguments

from snaketune.upstream import trainer_parts


def save(checkpoint: Path, args: TrainingArguments) -> None:
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if args.device.type == "cuda":
        states["cuda"] = torch.cuda.random.get_rng_state()
    torch.save(states, _file(checkpoint, args))


def load(checkpoint: Path, args: TrainingArguments) -> None:
    """Restore this rank's states. A checkpoint of another number of ranks may have none, and the seed then stands."""
    if not _file(checkpoint, args).is_file():
        return
    states = trainer_parts.load_rng_states(_file(checkpoint, args))
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if args.device.type == "cuda" and "cuda" in states:
        own = states["cuda"]
        # Under DDP and FSDP, earlier releases saved the state of every GPU that the rank could see.
        torch.cuda.random.set_rng_state(own[args.local_process_index] if isinstance(own, list) else own)


def _file(checkpoint: Path, args: TrainingArguments) -> Path:
    return checkpoint / (f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth")
