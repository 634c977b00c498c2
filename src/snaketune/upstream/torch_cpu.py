"""PyTorch's private operators that the tuning for CPUs calls."""

import torch


def onednn_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Compute `torch.nn.functional.linear` with oneDNN, without a gradient. The weight may be packed."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def onednn_packed(weight: torch.Tensor, rows: int) -> torch.Tensor:
    """Return a linear layer's weight in the layout that oneDNN wants for inputs of about so many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def softmax_backward_in_place(gradient: torch.Tensor, weights: torch.Tensor) -> None:
    """Turn the gradient of softmax's `weights` into that of its scores."""
    torch._softmax_backward_data(gradient, weights, -1, weights.dtype, grad_input=gradient)
