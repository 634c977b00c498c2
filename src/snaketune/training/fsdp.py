"""FSDP: shards a model's weights over the ranks, and gathers them again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from snaketune.models.probe import within
from snaketune.models.types import LanguageModel, unwrapped
from snaketune.upstream import bitsandbytes_layers, torch_modules, transformers_models


def place_of_loading() -> torch.device:
    """Give the device to load on. Only the first rank reads the weights; the others hold their shapes until `shard`."""
    return torch.device("meta" if torch.distributed.get_rank() else "cpu")


def shard(model: LanguageModel, device: torch.device, dtype: torch.dtype, shards: int, but: Sequence[str] = ()) -> None:
    """Shard a model a layer at a time. Ranks send each other weights in `dtype`, and sum gradients in fp32.

    Each `shards` ranks in a row, such as a node's, hold one copy of the model. The frozen modules named in `but` stay
    whole.
    """
    copies = torch.distributed.get_world_size() // shards
    shape, names = ((copies, shards), ("copies", "shards")) if copies > 1 else ((shards,), ("shards",))
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    layers = transformers_models.layer_classes(unwrapped(model))
    for layer in bitsandbytes_layers.four_bit_layers(model):
        _receive_scales(layer, device)
    left = {each for name, each in unwrapped(model).named_parameters() if within(name, but)}
    blocks = [each for name, each in unwrapped(model).named_modules() if not within(name, but)]
    for module in [*(each for each in reversed(blocks) if type(each).__name__ in layers), model]:
        for tensor in (*module.parameters(), *module.buffers()):
            if not isinstance(tensor, DTensor):
                _receive(tensor, device)
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=left or None)


def _receive(tensor: torch.Tensor, device: torch.device) -> None:
    """Put the first rank's values into the same object, so that tied weights stay tied."""
    values = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device)
    values = values.contiguous()
    torch.distributed.broadcast(values.detach(), 0)  # the backend may hold on to what it is given, which bars a swap
    if isinstance(tensor, torch.nn.Parameter):
        values = torch.nn.Parameter(values, tensor.requires_grad)
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)


def _receive_scales(layer: Any, device: torch.device) -> None:
    """Give every rank a 4-bit layer's scales, which stay whole. Its packed bytes become a weight like any other."""
    sent: list[Any] = [None if layer.weight.is_meta else (layer.weight.shape, bitsandbytes_layers.scales_of(layer))]
    torch.distributed.broadcast_object_list(sent, 0)
    shape, scales = sent[0]
    packed = torch.empty(shape, dtype=torch.uint8, device="meta") if layer.weight.is_meta else layer.weight.data
    bitsandbytes_layers.set_packed(layer, packed, scales, device)


@contextmanager
def gathered(model: LanguageModel) -> Iterator[None]:
    """Hold all weights whole, in the type that they are sent in, for passes without gradients.

    Every rank must enter this. Inside, the model is a plain one, so ranks need not make the same passes.
    """
    modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for module in modules:
        module.unshard()
    try:
        with torch_modules.without_fsdp_hooks(modules):
            yield
    finally:
        for module in modules:
            module.reshard()


def whole(state: Any) -> Any:
    """Gather a state dict's shards. Every rank must call this; the first gets the tensors, on the CPU."""
    if isinstance(state, dict):
        return {key: whole(value) for key, value in state.items()}
    if isinstance(state, DTensor):
        full = state.full_tensor()
        return full.cpu() if torch.distributed.get_rank() == 0 else None
    return state


def like(parameter: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Put whole values on a parameter's device. If that is sharded, only this rank's share of them stays there."""
    if isinstance(parameter, DTensor):
        return distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return values.to(parameter.device, copy=True)
