"""PyTorch's private names do what `upstream/torch_*.py` say.

The GPU's attention operators are held to their formula by `compute/test_kernels.py` and `inference/test_generation.py`,
on a real or a simulated GPU.
"""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.functional import linear, scaled_dot_product_attention

from snaketune.upstream import torch_attention, torch_compiler, torch_cpu, torch_dispatch, torch_modules


class Noted(torch_dispatch.OperatorMode):
    def __init__(self):
        super().__init__()
        self.in_place = {}

    def run(self, name, operator, arguments, keywords):
        self.in_place[name] = torch_dispatch.works_in_place(operator)
        return operator(*arguments, **keywords)


@pytest.mark.unit
def test_a_mode_sees_products_softmax_and_attention_under_the_names_that_it_knows():
    states = torch.ones(1, 2, 3, 8)
    with Noted() as mode:
        (states @ states.mT).softmax(-1).add_(1)
        scaled_dot_product_attention(states, states, states)
    assert {"bmm", torch_dispatch.SOFTMAXES[0], torch_dispatch.CPU_ATTENTION} <= mode.in_place.keys()
    assert [name for name, in_place in mode.in_place.items() if in_place] == ["add_"]
    assert all(hasattr(torch.ops.aten, name) for name in (*torch_dispatch.MATMULS, *torch_dispatch.SOFTMAXES))


@pytest.mark.unit
def test_tensors_are_found_at_any_depth():
    nested = ([torch.ones(1), 2], {"out": torch.ones(2)})
    assert list(map(len, torch_dispatch.tensors_in(nested))) == [1, 2]
    assert torch_dispatch.map_tensors(len, nested) == ([1, 2], {"out": 2})


@pytest.mark.unit
def test_a_stand_in_computes_with_other_parts_and_leaves_the_module_alone():
    layer = torch.nn.Linear(2, 2)
    layer.forward = torch.neg
    twin = torch_modules.stand_in(layer, weight=2 * torch.eye(2), bias=None)
    assert twin.forward(torch.ones(2)).tolist() == [2, 2]
    assert (len(list(layer.parameters())), layer.forward, layer.training) == (2, torch.neg, True)


@pytest.mark.unit
def test_a_view_is_told_from_a_copy():
    assert torch_modules.is_view(torch.ones(4).view(2, 2))
    assert not torch_modules.is_view(torch.ones(4).view(2, 2).clone())


def test_a_function_may_be_compiled_more_often_than_torch_allows():
    graphs = []
    double = torch.compile(
        lambda matrix: 2 * matrix, dynamic=False, fullgraph=True, backend=lambda graph, _: graphs.append(1) or graph
    )
    torch_compiler.allow_recompiles(9)
    for width in range(2, 11):
        double(torch.ones(width))
    assert len(graphs) == 9


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 8])
def test_a_kernel_takes_other_rows_and_is_kept_on_the_disk(rows, tmp_path, monkeypatch):
    def scaled(matrix, factor, weight):
        return None, (matrix * weight).mul_(factor), matrix.sum(0)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    weight = torch.arange(8.0)
    kernel = torch_compiler.Kernel(scaled, (torch.ones(rows, 8), 3, weight))
    assert [count for count in (1, 2, 8, 77) if kernel.takes(count)] == ([1] if rows == 1 else [2, 8, 77])
    given = torch.rand(1 if rows == 1 else 77, 8), 3, weight
    torch.testing.assert_close(kernel(len(given[0]), given), scaled(*given))
    hits = counters["inductor"]["fxgraph_cache_hit"]
    again = torch_compiler.Kernel(scaled, (torch.ones(rows, 8), 3, weight))
    assert (counters["inductor"]["fxgraph_cache_hit"], again.takes(1)) == (hits + 1, rows == 1)


@pytest.mark.unit
def test_the_allocator_takes_expandable_segments():
    torch_modules.use_expandable_segments()
    assert torch._C._accelerator_getAllocatorSettings() == "expandable_segments:True"


@pytest.mark.unit
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_gives_a_linear_layers_results():
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(3, 8), torch.randn(5, 8), torch.randn(5)
    torch.testing.assert_close(torch_cpu.onednn_linear(inputs, weight, bias), linear(inputs, weight, bias))
    if torch_cpu.onednn_has_bf16():
        inputs, weight = inputs.bfloat16(), weight.bfloat16()
        packed = torch_cpu.onednn_packed(weight, len(inputs))
        torch.testing.assert_close(torch_cpu.onednn_linear(inputs, packed, None), linear(inputs, weight))


@pytest.mark.unit
def test_softmaxs_gradient_is_made_in_place():
    scores, gradient = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    (weights := scores.softmax(-1)).backward(gradient)
    torch_cpu.softmax_backward_in_place(gradient, weights.detach())
    torch.testing.assert_close(gradient, scores.grad)


@pytest.mark.unit
def test_the_flash_operators_take_our_arguments():
    """On the meta device, which checks their schemas without a GPU."""
    states = [torch.empty(6, 2, 8, dtype=torch.bfloat16, device="meta")] * 3
    edges = torch.empty(3, dtype=torch.int32, device="meta")
    bounds = torch_attention.Bounds(edges, edges, 4, 4)
    results = torch_attention.flash_forward(states, bounds, 1.0, 2, 0.0)
    assert (results[0].shape, results[1].shape) == ((6, 2, 8), (2, 6))
    output, logsumexp = torch_attention.flash_decode(states, bounds, edges[1:], 1.0)
    assert (output.shape, logsumexp.shape) == ((6, 2, 8), (2, 6))
