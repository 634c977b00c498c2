"""Generation for many prompts: a shared prefix is computed once, and finished rows leave the batch."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import GenerationConfig

from snaketune.models import attention, forward
from snaketune.models.loading import causal_model
from snaketune.models.sampling import Sampler
from snaketune.models.scoring import TOKENS_PER_PASS
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens

MAX_ROWS = 256
PLAIN_ROWS = 16
CPU_CACHE_BYTES = 600_000_000

Advance = Callable[[int], None]
Pick = Callable[[torch.Tensor, Sequence[int], Sequence[Sequence[int]]], torch.Tensor]
"""From logits, their rows' numbers in the batch, and those rows' replies so far, to each row's next token."""


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    stops: Collection[int],
    share: bool,
    advance: Callable[[int], None] = lambda _: None,
    sampler: Sampler | None = None,
) -> list[list[int]]:
    """Each prompt's reply of at most its limit in tokens, with the stop token if it came. Greedy with no sampler.

    `advance` hears of every token of the prompts and of the limits, as it is computed or found not to be needed.
    """
    replies: list[list[int]] = [[] for _ in prompts]
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))

    def pick(logits: torch.Tensor, slots: Sequence[int], so_far: Sequence[Sequence[int]]) -> torch.Tensor:
        rows = [batch[slot] for slot in slots]
        texts = [(prompts[row], reply) for row, reply in zip(rows, so_far, strict=True)]
        return sampler.pick(logits, rows, texts) if sampler else logits.argmax(-1)

    # A model that is being trained caches copies of its weights, which must not become inference tensors.
    with torch.no_grad() if sampler else torch.inference_mode():
        while order:
            width = len(prompts[order[0]]) + max(limits)
            size = max(1, min(MAX_ROWS, _cache_tokens(model) // width)) if share else PLAIN_ROWS
            batch, order = order[:size], order[size:]
            decode = _decode if share else _own_generate
            made = decode(model, [prompts[i] for i in batch], [limits[i] for i in batch], set(stops), advance, pick)
            for index, reply in zip(batch, made, strict=True):
                replies[index] = reply
    return replies


def _cache_tokens(model: Any) -> int:
    config, weight = causal_model(model).config.get_text_config(), model.get_input_embeddings().weight
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    budget = CPU_CACHE_BYTES
    if weight.is_cuda:  # what PyTorch keeps from a training step is free too
        idle = torch.cuda.memory_reserved(weight.device) - torch.cuda.memory_allocated(weight.device)
        budget = (torch.cuda.mem_get_info(weight.device)[0] + idle) // 3
    return budget // (2 * config.num_hidden_layers * heads * width * weight.element_size())


class _Cache:
    """Keys and values for a batch, allocated once. Row r has its token at position p in slot [r, :, p]."""

    def __init__(self, rows: int, width: int) -> None:
        self.rows, self.width = rows, width
        self.layers: dict[int, list[torch.Tensor]] = {}
        self.positions = torch.zeros(0)
        self.reach = 0

    def write(self, layer: int, rows: torch.Tensor, positions: torch.Tensor, *states: torch.Tensor) -> None:
        """`states` are the keys and the values, as (tokens, heads, width)."""
        if layer not in self.layers:
            self.layers[layer] = [s.new_zeros(self.rows, s.shape[1], self.width, s.shape[2]) for s in states]
        for slots, state in zip(self.layers[layer], states, strict=True):
            slots[rows, :, positions] = state

    def move(self, source: int, target: int) -> None:
        for slots in (slots for pair in self.layers.values() for slots in pair):
            slots[target, :, : self.reach] = slots[source, :, : self.reach]

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        window: int | None,
        **options: Any,
    ) -> torch.Tensor:
        rows, heads = query.shape[:2]
        self.write(layer, torch.arange(rows, device=query.device), self.positions, key[:, :, 0], value[:, :, 0])
        keys, values = (slots[:rows, :, : self.reach] for slots in self.layers[layer])
        distance = self.positions[:, None] - torch.arange(self.reach, device=query.device)
        visible = (distance >= 0) & (distance < (window or self.reach))
        # The heads that share a key are its queries, so that each key is read once.
        grouped = query.reshape(rows, keys.shape[1], -1, query.shape[-1])
        output = scaled_dot_product_attention(grouped, keys, values, visible[:, None, None], **options)
        return output.reshape(rows, 1, heads, -1)


class _Prefill:
    """Attends over a tree of prompts, and hands every prompt the keys and values of its path."""

    def __init__(self, tree: attention.TreeLayout, cache: _Cache, *slots: torch.Tensor) -> None:
        self.tree, self.cache = tree, cache
        self.nodes, self.rows, self.positions = slots

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        window: int | None,
        **options: Any,
    ) -> torch.Tensor:
        self.cache.write(layer, self.rows, self.positions, *(s[0].transpose(0, 1)[self.nodes] for s in (key, value)))
        return self.tree.attend(layer, query, key, value, window, **options)


def _decode(
    model: Any, prompts: list[Sequence[int]], limits: list[int], stops: set[int], advance: Advance, pick: Pick
) -> list[list[int]]:
    inner = causal_model(model)
    lengths = np.array([len(prompt) for prompt in prompts])
    cache = _Cache(len(prompts), int(lengths.max()) + max(limits))
    # With a target after every token, a tree's `target_nodes` are its prompts' paths.
    sequences = [Tokens(np.array([*prompt, 0]), np.arange(len(prompt) + 1) > 0) for prompt in prompts]
    last: dict[int, torch.Tensor] = {}
    for members, _ in trees.cut(sequences, TOKENS_PER_PASS[inner.device.type]):
        tree = trees.build([sequences[index] for index in members])
        slots = (tree.target_nodes, np.repeat(members, lengths[members]), tree.positions[tree.target_nodes])
        layout = _Prefill(forward.tree_layout(inner, tree), cache, *(forward.on(inner, part) for part in slots))
        ends = forward.on(inner, tree.target_nodes[np.cumsum(lengths[members]) - 1])
        last.update(zip(members, forward.hidden_states(inner, tree, layout)[ends], strict=True))
        advance(int(lengths[members].sum()))
    hidden = torch.stack([last[index] for index in range(len(prompts))])
    replies: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))
    while True:
        logits = inner.get_output_embeddings()(hidden)
        if cap := getattr(inner.config, "final_logit_softcapping", None):
            logits = (logits.float() / cap).tanh() * cap
        for index, token in zip(active, pick(logits, active, [replies[i] for i in active]).tolist(), strict=True):
            replies[index].append(token)
        cache.reach = max(int(lengths[index]) + len(replies[index]) for index in active)
        advance(len(active))
        for slot in reversed(range(len(active))):
            reply = replies[active[slot]]
            if reply[-1] in stops or len(reply) >= limits[active[slot]]:
                advance(limits[active[slot]] - len(reply))
                if slot < len(active) - 1:  # the last row takes the finished one's slot
                    cache.move(len(active) - 1, slot)
                active[slot] = active[-1]
                active.pop()
        if not active:
            return replies
        ids = forward.on(inner, np.array([replies[index][-1:] for index in active]))
        cache.positions = forward.on(inner, np.array([lengths[index] + len(replies[index]) - 1 for index in active]))
        output = inner.base_model(ids, position_ids=cache.positions[:, None], **attention.inputs(cache, ids.device))
        hidden = output.last_hidden_state[:, 0]


def _own_generate(
    model: Any, prompts: list[Sequence[int]], limits: list[int], stops: set[int], advance: Advance, pick: Pick
) -> list[list[int]]:
    width, padding = max(map(len, prompts)), min(stops)
    ids = np.array([[padding] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    real = np.array([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    greedy = GenerationConfig(
        max_new_tokens=max(limits), do_sample=False, eos_token_id=sorted(stops), pad_token_id=padding
    )

    def leave_only_the_pick(so_far: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        picked = pick(logits, range(len(prompts)), so_far[:, width:].tolist())
        return torch.full_like(logits, -torch.inf).scatter_(1, picked[:, None], 0)

    inputs = {"input_ids": forward.on(model, ids), "attention_mask": forward.on(model, real), "use_cache": True}
    made = model.generate(**inputs, generation_config=greedy, logits_processor=[leave_only_the_pick])
    advance(sum(map(len, prompts)) + sum(limits))
    replies = [row[:limit] for row, limit in zip(made[:, width:].tolist(), limits, strict=True)]
    return [reply[: next((at + 1 for at, token in enumerate(reply) if token in stops), None)] for reply in replies]
