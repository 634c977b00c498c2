"""Generation for many prompts: a shared prefix is computed once, and waiting prompts replace finished ones."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from snaketune.compute import forward, rope_scaling
from snaketune.inference.engine import decode_options, hf_generate
from snaketune.inference.engine.sampling import Sampler
from snaketune.inference.engine.slots import SlotRequest, Slots, width_for
from snaketune.models import hardware, shapes
from snaketune.models.loading import causal_model

MAX_ROWS = 256
PLAIN_ROWS, PLAIN_ROWS_ON_A_GPU = 16, 64
CPU_CACHE_BYTES = 600_000_000
BAND = 0.7
"""Prompts that need less than this share of a slot wait for a cache with more and narrower slots."""

Advance = Callable[[int], None]
Pick = Callable[[torch.Tensor, Sequence[int], Sequence[Sequence[int]]], torch.Tensor]
"""From logits, their rows' numbers, and those rows' replies so far, to each row's next token."""


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    stops: Collection[int],
    share: bool,
    advance: Advance = lambda _: None,
    sampler: Sampler | None = None,
    heard: Callable[[int, list[int]], None] = lambda *_: None,
    families: Sequence[Hashable] = (),
) -> list[list[int]]:
    """Each prompt's reply of at most its limit in tokens, with the stop token if it came. Greedy with no sampler.

    `advance` hears of every token of the prompts and of the limits, as it is computed or found not to be needed.
    `heard` gets a prompt's number and its reply's new tokens, as they come.
    Prompts of one of the `families`, such as a conversation's turns, are read together however their lengths differ.
    """
    request = SlotRequest(prompts, limits, set(stops), sampler, advance, heard, [[] for _ in prompts], families)
    # Not inference mode: a model that is being trained caches copies of its weights for its backward pass.
    with torch.no_grad():
        # A recurrent layer's state has no place in the slots' cache.
        in_slots = share and prompts and not forward.state_of(model).mixers
        ways = decode_options.ways_of(model, prompts) if in_slots else decode_options.DecodeOptions()
        with decode_options.merging(model, ways):
            for rows in _by_frequencies(model, request):
                for band, count in _bands(model, request, rows):
                    _answer(model, request, band, count, ways)
    return request.replies


def _answer(model: Any, request: SlotRequest, rows: list[int], count: int, ways: decode_options.DecodeOptions) -> None:
    if ways.in_slots and not _crosses(model, request, rows[:1]):
        Slots(model, request, sorted(rows, key=lambda row: list(request.prompts[row])), count, ways.replayed).run()
        return
    size = min(count, PLAIN_ROWS_ON_A_GPU if model.device.type == "cuda" else PLAIN_ROWS)
    form = hf_generate.form_of(model, request.prompts[rows[0]], request.stops)
    size = size if form.batched and forward.state_of(model).pads else 1
    for batch in (rows[first : first + size] for first in range(0, len(rows), size)):
        for part in [[row] for row in batch] if _crosses(model, request, batch) else [batch]:
            _own_generate(model, request, part, form.cached)


def _crosses(model: Any, request: SlotRequest, rows: list[int]) -> bool:
    """Whether a padded batch of these rows may change its rotary frequencies half way."""
    above, width = rope_scaling.threshold(causal_model(model).config), max(len(request.prompts[row]) for row in rows)
    return above is not None and width <= above < width + max(request.limits[row] for row in rows)


def _by_frequencies(model: Any, request: SlotRequest) -> Iterable[list[int]]:
    """Rows that are short throughout, long throughout, or first one and then the other."""
    above, groups = rope_scaling.threshold(causal_model(model).config), dict[tuple[bool, bool], list[int]]()
    for row, (prompt, limit) in enumerate(zip(request.prompts, request.limits, strict=True)):
        long = (len(prompt) > above, len(prompt) + limit > above) if above else (False, False)
        groups.setdefault(long, []).append(row)
    return groups.values()


def _bands(model: Any, request: SlotRequest, rows: list[int]) -> Iterator[tuple[list[int], int]]:
    """Rows of like lengths, longest first, and how many of them the cache has room for at once."""
    widths = {row: width_for(request, family) for family in request.by_family(rows) for row in family}
    rows = sorted(widths, key=lambda row: -widths[row])
    while rows:
        width = widths[rows[0]]
        count = room_for(model, width, len(rows))
        alike = len(rows) if count == MAX_ROWS else sum(widths[row] >= BAND * width for row in rows)
        band, rows = rows[: max(count, alike)], rows[max(count, alike) :]
        yield band, count


def room_for(model: Any, width: int, rows: int) -> int:
    """How many of these rows of `width` tokens the cache can hold at once."""
    weight, values = model.get_input_embeddings().weight, shapes.cached_values(causal_model(model).config)
    budget = hardware.free_bytes(weight.device) // 3 if weight.is_cuda else CPU_CACHE_BYTES
    return max(1, min(MAX_ROWS, rows, budget // (width * values * hardware.product_dtype(weight).itemsize)))


def _own_generate(model: Any, request: SlotRequest, rows: list[int], cached: bool) -> None:
    prompts, limits = [request.prompts[row] for row in rows], [request.limits[row] for row in rows]
    replies = [request.replies[row] for row in rows]

    def pick(logits: torch.Tensor) -> torch.Tensor:
        texts = list(zip(prompts, replies, strict=True))
        picked = request.sampler.pick(logits, rows, texts) if request.sampler else logits.argmax(-1)
        for row, reply, limit, token in zip(rows, replies, limits, picked.tolist(), strict=True):
            if len(reply) < limit and not (reply and reply[-1] in request.stops):
                reply.append(token)
                request.heard(row, [token])
        return picked

    hf_generate.run(model, prompts, max(limits), request.stops, cached, pick)
    request.advance(sum(map(len, prompts)) + sum(limits))
