"""Adds gradients straight into the step's own buffers, for one process on a CPU.

Autograd would give each pass a new dense gradient for the embedding and another for the output layer, each as large
as the vocabulary, and a new fp32 copy of every other. DDP and FSDP need those, since they listen for them.
"""

from functools import partial
from typing import Any

import torch

from snaketune.models.types import LanguageModel


class Buffers:
    """A gradient for each linear layer, and its weight in bf16. The loss head finds them as a runner's `buffers`."""

    def __init__(self, model: LanguageModel) -> None:
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}
        """Of the embedding and the output layer."""
        self.of_linear_layers: dict[torch.Tensor, torch.Tensor] = {}
        self.bf16_copies: dict[torch.Tensor, torch.Tensor] = {}
        embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
        plain = type(embedding) is torch.nn.Embedding and (output is None or type(output) is torch.nn.Linear)
        ends = [layer.weight for layer in (embedding, output) if plain and layer is not None]
        if ends and all(weight.requires_grad for weight in ends):
            embedding.sparse = True
            self.gradients |= {weight: torch.zeros_like(weight) for weight in ends}
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and layer is not output and layer.weight.requires_grad:
                self.of_linear_layers[layer.weight] = torch.empty_like(layer.weight)
                layer.forward = partial(self._linear, layer)  # type: ignore[method-assign]

    def begin_step(self) -> None:
        """Zero the gradients. A linear layer has none until the step's first pass writes it."""
        for weight in self.of_linear_layers:
            weight.grad = None
        for weight, gradient in self.gradients.items():
            weight.grad = gradient.zero_()
        self.refresh()

    def refresh(self) -> None:
        """Make the bf16 copies anew, after the weights changed."""
        for weight, copy in self.bf16_copies.items():
            copy.copy_(weight.detach())

    def _linear(self, layer: Any, inputs: torch.Tensor) -> torch.Tensor:
        weight, bias, working = layer.weight, layer.bias, layer.weight.detach()
        if torch.is_autocast_enabled("cpu"):
            if weight not in self.bf16_copies:
                self.bf16_copies[weight] = working.to(torch.get_autocast_dtype("cpu"))
            working = self.bf16_copies[weight]
        bias = None if bias is None else bias.to(working.dtype)
        return _Linear.apply(inputs.to(working.dtype), weight, working, bias, self.of_linear_layers[weight])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, working: torch.Tensor, bias: Any, buffer: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight, ctx.working, ctx.buffer = weight, working, buffer
        return torch.nn.functional.linear(inputs, working, bias)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        rows = upstream.flatten(0, -2)
        to_weight = rows.T @ inputs.flatten(0, -2)
        ctx.weight.grad = ctx.buffer.copy_(to_weight) if ctx.weight.grad is None else ctx.weight.grad.add_(to_weight)
        to_inputs = upstream @ ctx.working if ctx.needs_input_grad[0] else None
        return to_inputs, None, None, rows.sum(0) if ctx.needs_input_grad[3] else None, None
