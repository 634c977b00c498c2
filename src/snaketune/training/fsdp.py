"""FSDP. Weights and optimizer state are saved whole, so a checkpoint resumes on any number of GPUs."""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from snaketune.models.types import LanguageModel, unwrapped
from snaketune.upstream import transformers_models


def place_of_loading() -> torch.device:
    """Give the device to load on. Only the first rank reads the weights; the others hold their shapes until `shard`."""
    return torch.device("meta" if torch.distributed.get_rank() else "cpu")


def shard(model: LanguageModel, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    """Shard a model a layer at a time. Ranks send each other weights in `dtype`, and sum gradients in fp32."""
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    layers = transformers_models.layer_classes(unwrapped(model))
    for module in [*(each for each in reversed([*model.modules()]) if type(each).__name__ in layers), model]:
        for tensor in (*module.parameters(), *module.buffers()):
            if not isinstance(tensor, DTensor):
                _receive(tensor, device)
        fully_shard(module, mesh=mesh, mp_policy=policy)


def _receive(tensor: torch.Tensor, device: torch.device) -> None:
    """Put the first rank's values into the same object, so that tied weights stay tied."""
    values = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device)
    values = values.contiguous()
    torch.distributed.broadcast(values.detach(), 0)  # the backend may hold on to what it is given, which bars a swap
    if isinstance(tensor, torch.nn.Parameter):
        values = torch.nn.Parameter(values, tensor.requires_grad)
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)


def whole(state: Any) -> Any:
    """Gather a state dict's shards. Every rank must call this; the first gets the tensors, on the CPU."""
    if isinstance(state, dict):
        return {key: whole(value) for key, value in state.items()}
    if isinstance(state, DTensor):
        full = state.full_tensor()
        return full.cpu() if torch.distributed.get_rank() == 0 else None
    return state


def split_like_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Shard an optimizer's state, after it was loaded whole."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(parameter, DTensor) and torch.is_tensor(value) and value.shape == parameter.shape:
                state[name] = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
