"""FSDP. Weights and optimizer state are saved whole, so a checkpoint resumes on any number of cards."""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from snaketune.models.loading import causal_model


def shard(model: Any, device: torch.device) -> None:
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    layers = causal_model(model)._no_split_modules or ()
    for module in list(model.modules()):
        if type(module).__name__ in layers:
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)


def whole(state: Any) -> Any:
    """Every rank must call this. The first gets the tensors, on the CPU; the others get nothing in their place."""
    if isinstance(state, dict):
        return {key: whole(value) for key, value in state.items()}
    if isinstance(state, DTensor):
        full = state.full_tensor()
        return full.cpu() if torch.distributed.get_rank() == 0 else None
    return state


def split_like_parameters(optimizer: Any) -> None:
    """After whole state was loaded."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(parameter, DTensor) and torch.is_tensor(value) and value.shape == parameter.shape:
                state[name] = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
