"""Runs each fast path beside the plain one for `doctor`, on a random model: results, gradients and speed."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.models.qwen3 import modeling_qwen3

from snaketune.compute import attention, compiled_regions, fast_paths, forward, fused, head, self_check
from snaketune.compute.attention import blocks, segments
from snaketune.compute.attention.terms import AttentionKind
from snaketune.compute.fused import gate, lora, norm, rotary
from snaketune.compute.runner import ModelRunner
from snaketune.inference import engine
from snaketune.inference.engine import decode_options
from snaketune.inference.engine.decode_options import DecodeOptions
from snaketune.models import adapters
from snaketune.models.hardware import Hardware, is_out_of_memory
from snaketune.models.loaded import LoadedModel
from snaketune.models.types import LanguageModel
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens

SIZES = {"cuda": (2048, 151936, 4096), "cpu": (512, 16384, 1024)}
"""Hidden size, vocabulary and tokens. On a GPU they are Qwen3-1.7B's and a step's, with two of its layers."""
ATTENTION: dict[str, dict[str, Any]] = {
    "": {},
    "a window": {"windowed": True},
    "a soft cap": {"capped": True},
    "sinks": {"sinks": True},
}
ROWS, REPLY, REPEATS = 16, 32, 3


@dataclass(frozen=True)
class PathCheck:
    """How one fast path did beside the plain one."""

    path: str
    beside: str
    fault: str | None = None
    difference: float | None = None
    """The largest relative distance among results and gradients."""
    plain_seconds: float | None = None
    seconds: float | None = None


class Checkup:
    """A random model and rows, on which the paths are tried."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, (self.hidden, self.vocabulary, self.tokens) = hardware, SIZES[hardware.device.type]
        self.heads = self.hidden // 128
        widths = {"hidden_size": self.hidden, "intermediate_size": 3 * self.hidden, "vocab_size": self.vocabulary}
        counts = {"num_hidden_layers": 2, "num_attention_heads": self.heads, "num_key_value_heads": self.heads // 2}
        self.config = AutoConfig.for_model("qwen3", **widths, **counts)
        torch.manual_seed(0)
        self.model: PreTrainedModel = self._random_model()
        self.runner = ModelRunner(LoadedModel(self.model))
        draw, length = np.random.default_rng(0), self.tokens // ROWS
        starts = draw.integers(self.vocabulary, size=(4, length * 3 // 4)).tolist()
        ends = draw.integers(self.vocabulary, size=(ROWS, length // 4)).tolist()
        self.rows = [Tokens.joined(starts[number % 4], end) for number, end in enumerate(ends)]

    def findings(self) -> Iterator[PathCheck]:
        """Try each path, and yield how it did."""
        yield from self._attention()
        yield from self._operators()
        yield self._found(self_check.NAME, "a padded batch", self._tree)
        base = LoadedModel(self._random_model().to(self.hardware.dtype))
        self.runner = ModelRunner(adapters.add(base, {"r": 16, "init_lora_weights": False}))
        self.model = self.runner.model
        adapters.leave_casts_to_autocast(self.model)
        layer = next(module for module in self.model.modules() if lora.replacement(module))
        yield self._found(lora.NAME, "PEFT's", partial(self._module, lora, layer))
        yield from self._generation()

    def _random_model(self) -> LanguageModel:
        with self.hardware.device:
            return AutoModelForCausalLM.from_config(copy.deepcopy(self.config))

    def _found(self, path: str, beside: str, measure: Callable[[], dict[str, float]]) -> PathCheck:
        try:
            return PathCheck(path, beside, None, **measure())
        except Exception as error:
            reason = "the device has too little free memory" if is_out_of_memory(error) else None
            return PathCheck(path, beside, reason or fast_paths.reason_for(error))

    def _seconds(self, work: Callable[[], Any]) -> float:
        times = []
        for _ in range(1 + REPEATS):  # the first may compile
            began = time.perf_counter()
            work()
            if self.hardware.device.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])

    def _compare(self, fast: Any, plain: Any, inputs: list[torch.Tensor], autocast: bool = True) -> dict[str, float]:
        """Compare and time two ways of computing something from the inputs, forward and backward."""

        def cast(way: Any, *leaves: torch.Tensor) -> torch.Tensor:
            with self.hardware.autocast(autocast):
                return way(*leaves)

        def both_ways(way: Any) -> None:
            leaves = [each.detach().requires_grad_() for each in inputs]
            torch.autograd.grad(result := cast(way, *leaves), leaves, result.detach())

        ours, theirs = partial(both_ways, fast), partial(both_ways, plain)
        found, expected = (fast_paths.with_gradients(partial(cast, way), inputs) for way in (fast, plain))
        dtype = self.hardware.dtype if autocast else inputs[0].dtype
        distance = fast_paths.require_same(found, expected, fast_paths.ROUNDING[dtype])
        del found, expected
        return {"difference": distance, "plain_seconds": self._seconds(theirs), "seconds": self._seconds(ours)}

    def _attention(self) -> Iterator[PathCheck]:
        tree = trees.build(self.rows)
        branches = forward.tree_layout(self.runner, tree)
        usual = AttentionKind(self.hardware.device, self.hardware.dtype, self.heads, self.heads // 2, 128, 128)
        kinds = {words: usual._replace(**extras) for words, extras in ATTENTION.items()}
        if usual.dtype != torch.float32:
            kinds["fp32"] = usual._replace(dtype=torch.float32)
        for words, kind in kinds.items():
            plain = segments if segments.takes(kind) else blocks
            fast = next((kernel for kernel in attention.BEST_FIRST if kernel.takes(kind)), plain)
            if fast is not plain:
                ours, theirs = (partial(attention.attended, kernel, kind, branches) for kernel in (fast, plain))
                measure = partial(
                    self._compare, ours, theirs, attention.trial_inputs(kind, len(tree.ids)), autocast=False
                )
                yield self._found(f"{fast.NAME}{words and ', with '}{words}", plain.NAME, measure)

    def _noise(self, *shape: int, half: bool = False) -> torch.Tensor:
        like = torch.empty(0, dtype=self.hardware.dtype if half else torch.float32, device=self.hardware.device)
        return fast_paths.noise(*shape, like=like, seed=shape[0])

    def _operators(self) -> Iterator[PathCheck]:
        layer = self.model.model.layers[0]
        yield self._found(norm.NAME, "transformers'", partial(self._module, norm, layer.input_layernorm, half=False))
        yield self._found(gate.NAME, "transformers'", partial(self._module, gate, layer.mlp))
        yield self._found(rotary.NAME, "transformers'", self._rotary)
        yield self._found(head.NAME, "whole logits", self._head)
        if compiled_regions.compiles(self.hardware.device):
            yield self._found(compiled_regions.NAME, "the same norm, as written", self._region)

    def _module(self, part: Any, module: Any, half: bool = True) -> dict[str, float]:
        inputs = [self._noise(1, self.tokens, self.hidden, half=half)]
        return self._compare(part.replacement(module), module.forward, inputs)

    def _rotary(self) -> dict[str, float]:
        states = [self._noise(1, self.tokens, heads, 128, half=True) for heads in (self.heads, self.heads // 2)]
        module, positions = self.model.model.rotary_emb, torch.arange(self.tokens, device=self.hardware.device)[None]

        def turn(angles: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            return torch.cat(
                modeling_qwen3.apply_rotary_pos_emb(query.transpose(1, 2), key.transpose(1, 2), *angles), 1
            )

        marked: Any = rotary.replacement(module)
        ours, theirs = (partial(turn, way(self._noise(1), positions)) for way in (marked, module))
        return self._compare(ours, theirs, states)

    def _head(self) -> dict[str, float]:
        inputs = [self._noise(self.tokens // 4, self.hidden), self.model.lm_head.weight]
        targets = torch.linspace(0, self.vocabulary - 1, len(inputs[0]), device=self.hardware.device).long()

        def whole(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return -torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")

        found = self._compare(
            lambda hidden, weight: head.log_probs(head.Logits(hidden, weight), targets), whole, inputs
        )
        return _unless_dropped(head.NAME, found)

    def _region(self) -> dict[str, float]:
        given = self._noise(self.tokens, self.hidden), self._noise(self.hidden), 1e-6, 0.0, self.hardware.dtype
        ours, plain = partial(norm.normalize, *given), partial(norm.normalize.plain, *given)
        found = {"plain_seconds": self._seconds(plain), "seconds": self._seconds(ours)}
        return _unless_dropped(compiled_regions.NAME, found | {"difference": fast_paths.difference(ours(), plain())})

    def _tree(self) -> dict[str, float]:
        def step() -> list[torch.Tensor]:
            with self.hardware.autocast():
                scores = forward.log_probs(self.runner, self.rows).log_probs
            layers = list(self.model.model.layers.parameters())
            return [scores, torch.cat([each.flatten() for each in torch.autograd.grad(scores.sum(), layers)])]

        plain, plain_seconds = step(), self._seconds(step)
        self_check.enable_fast_paths(self.runner, self.rows, self.hardware)
        if not self.runner.shares_prefixes:
            raise fast_paths.Unsuited(fast_paths.dropped[self_check.NAME])
        found = {"difference": fast_paths.difference(step(), plain), "plain_seconds": plain_seconds}
        return _unless_dropped(fused.NAME, found | {"seconds": self._seconds(step)})

    def _generation(self) -> Iterator[PathCheck]:
        """Try each decode option on top of those before it."""
        self.model.to(self.hardware.dtype).eval()
        self_check.enable_fast_paths(self.runner, self.rows)
        options = DecodeOptions()
        for field in DecodeOptions._fields if self.hardware.device.type == "cuda" else ["in_slots"]:
            more, name = options._replace(**{field: True}), decode_options.NAMES[field]
            finding = self._found(name, "`generate`", partial(self._replies, name, more))
            options = options if finding.fault else more
            yield finding

    @torch.no_grad()
    def _replies(self, name: str, options: DecodeOptions) -> dict[str, float]:
        prompts = np.array([row.ids for row in self.rows], np.int64)
        decode_options.prove(self.runner, prompts.tolist(), options)
        self.runner.verdicts |= {decode_options.NAMES[field]: on for field, on in options._asdict().items()}
        seconds = self._seconds(partial(engine.generate, self.runner, prompts.tolist(), [REPLY] * ROWS, [-1]))
        greedy = GenerationConfig(max_new_tokens=REPLY, do_sample=False, pad_token_id=0)
        ids = self.runner.on_device(prompts)
        plain = partial(
            self.model.generate, input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=greedy
        )
        self.runner.fuse(False)
        try:
            found = {"seconds": seconds, "plain_seconds": self._seconds(plain)}
        finally:
            self.runner.fuse()
        return _unless_dropped(name, found)


def _unless_dropped(name: str, found: dict[str, float]) -> dict[str, float]:
    """A path that was dropped has been measured as the plain one."""
    if name in fast_paths.dropped:
        raise fast_paths.Unsuited(fast_paths.dropped[name])
    return found
