"""The part of a checkpoint that each rank writes for itself under FSDP, by `torch.distributed.checkpoint`.

It holds the optimizer's large tensors and, unless the checkpoint has the model's own files, the weights that train.
Any number of ranks can read it, sharded or not, and each reads only what it is to hold.
"""

import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from snaketune.training import fsdp

FOLDER, INDEX, HIDDEN_INDEX = "shards", "index", ".metadata"
"""torch hides its index, and a checkpoint's listing and uploads leave hidden files out. So it is renamed."""
Tensors = Mapping[str, torch.Tensor]


class _Reader(dcp.FileSystemReader):
    def __init__(self, checkpoint: Path) -> None:
        super().__init__(checkpoint / FOLDER)
        self.fs.concat_path = lambda folder, name: Path(folder, INDEX if name == HIDDEN_INDEX else name)  # type: ignore[method-assign, assignment]


def save(checkpoint: Path, optimizer: torch.optim.Optimizer, weights: Tensors) -> dict[str, Any]:
    """Write this rank's shards. Every rank calls this. The first gets the rest of the optimizer's state dict."""
    state, parameters = optimizer.state_dict(), _parameters(optimizer)
    tensors, rest = {f"weights/{name}": weight.detach() for name, weight in weights.items()}, dict[int, Any]()
    for number, values in state["state"].items():
        rest[number] = {}
        for name, value in values.items():
            if isinstance(value, DTensor) and value.shape == parameters[number].shape:
                tensors[f"optimizer/{number}/{name}"] = value
            else:
                rest[number][name] = value
    dcp.save(tensors, checkpoint_id=checkpoint / FOLDER)
    if torch.distributed.get_rank() == 0:
        (checkpoint / FOLDER / HIDDEN_INDEX).rename(checkpoint / FOLDER / INDEX)
        for part in _Reader(checkpoint).read_metadata().storage_data.values():
            (checkpoint / FOLDER / part.relative_path).stat()  # another node's file must have arrived
    return state | {"state": fsdp.whole(rest)}


def load_weights(checkpoint: Path, weights: Tensors) -> None:
    """Read the trained weights into a model that was loaded from its start."""
    _read(checkpoint, {f"weights/{name}": weight.detach() for name, weight in weights.items()})


def load_optimizer(checkpoint: Path, optimizer: torch.optim.Optimizer, file: Path) -> None:
    """Restore an optimizer from the `file` of its state dict, and from the checkpoint's shards if it has any.

    The file is mapped, so under FSDP a rank holds one whole tensor at a time of a state that was saved whole.
    """
    parameters = _parameters(optimizer)
    is_sharded = isinstance(parameters[0], DTensor)
    projectors = _projectors(optimizer)
    # Several ranks on one machine could fill its memory with their copies, and torch moves no projector's tensors.
    place = parameters[0].device if (torch.distributed.is_initialized() or projectors) and not is_sharded else "cpu"
    with torch.serialization.safe_globals(projectors):
        state = torch.load(file, place, mmap=is_sharded)
    for number, values in state["state"].items() if is_sharded else ():
        for name, value in values.items():
            if torch.is_tensor(value):
                fits = value.shape == parameters[number].shape
                values[name] = fsdp.like(parameters[number], value) if fits else value.clone()
    if (checkpoint / FOLDER).is_dir():
        tensors = {}
        for key in _Reader(checkpoint).read_metadata().state_dict_metadata:
            if key.startswith("optimizer/"):
                _, number, name = key.split("/")
                tensors[key] = state["state"][int(number)][name] = torch.empty_like(parameters[int(number)])
        _read(checkpoint, tensors)
    optimizer.load_state_dict(state)


def _projectors(optimizer: torch.optim.Optimizer) -> list[Any]:
    """List the classes whose instances GaLore and APOLLO keep in their state."""
    module = sys.modules[type(getattr(optimizer, "optimizer", optimizer)).__module__]
    return [value for name, value in vars(module).items() if name.endswith("Projector")]


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """List its parameters by the numbers that they have in its state dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _read(checkpoint: Path, tensors: Tensors) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # one process may read what many wrote
        dcp.load(dict(tensors), storage_reader=_Reader(checkpoint))
