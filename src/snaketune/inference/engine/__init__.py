"""Generates for many prompts: a shared prefix is computed and held once, and waiting prompts replace finished ones."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

import torch

from snaketune.compute import rope_scaling
from snaketune.compute.runner import ModelRunner
from snaketune.inference.engine import decode_options, hf_generate, prefixes
from snaketune.inference.engine.buffers import Kept
from snaketune.inference.engine.guide import Guide
from snaketune.inference.engine.guided_slots import GuidedSlots
from snaketune.inference.engine.sampling import Sampler
from snaketune.inference.engine.slot_request import SlotRequest
from snaketune.inference.engine.slots import Slots
from snaketune.models import hardware, shapes
from snaketune.tokens import image_ids

MAX_ROWS = 256
PLAIN_ROWS, PLAIN_ROWS_ON_A_GPU = 16, 64
BAND = 0.7
"""Prompts that need less than this share of a slot wait for a KV cache with more and narrower slots."""
MOST_MASKED_PREFIXES = 16
"""In a GPU's pool without flash attention, where each query meets the whole pool."""


def generate(
    runner: ModelRunner,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    stops: Collection[int],
    advance: Callable[[int], None] = lambda _: None,
    sampler: Sampler | None = None,
    heard: Callable[[int, list[int]], None] = lambda *_: None,
    families: Sequence[Hashable] = (),
    guide: Guide | None = None,
    kept: Kept | None = None,
) -> list[list[int]]:
    """Generate each prompt's reply, of at most its limit in tokens, with the stop token if it came.

    It is greedy with no sampler, and free with no guide.
    `advance` hears of every token of the prompts and of the limits, as it is computed or found not to be needed.
    `heard` gets a prompt's number and its reply's new tokens, as they come.
    Prompts of one of the `families`, such as a conversation's turns, are prefilled together whatever their lengths.
    """
    if not prompts:
        return []
    request = SlotRequest(list(prompts), list(limits), set(stops), sampler, advance, heard, families, guide)
    # Not inference mode: a model that is being trained caches copies of its weights for its backward pass.
    with torch.no_grad():
        options = decode_options.choose(runner, prompts)
        with decode_options.weights(runner, options, kept) as kept:
            for rows in _by_frequencies(runner, request):
                if options.in_slots and not _crosses(runner, request, rows[:1]):
                    request.shared |= prefixes.plan(prompts, rows)
                    for band, count in _bands(runner, request, rows):
                        kind = GuidedSlots if guide else Slots
                        kind(runner, request, band, count, options.replayed, kept).run(band)
                else:
                    for band, count in _bands(runner, request, rows):
                        _without_slots(runner, request, band, count)
    return request.replies


def _without_slots(runner: ModelRunner, request: SlotRequest, rows: list[int], count: int) -> None:
    size = min(count, PLAIN_ROWS_ON_A_GPU if runner.device.type == "cuda" else PLAIN_ROWS)
    rows = sorted(rows, key=lambda row: -request.width([row]))
    tried = max((request.prompts[row] for row in rows), key=image_ids.has_any)
    batched, cached = hf_generate.choose(runner, tried, request.stops)
    size = size if batched and runner.pads else 1
    for batch in (rows[first : first + size] for first in range(0, len(rows), size)):
        for part in [[row] for row in batch] if _crosses(runner, request, batch) else [batch]:
            _own_generate(runner, request, part, cached)


def _crosses(runner: ModelRunner, request: SlotRequest, rows: list[int]) -> bool:
    """Return whether a padded batch of these rows may change its rotary frequencies half way."""
    above, width = rope_scaling.threshold(runner.inner.config), max(len(request.prompts[row]) for row in rows)
    return above is not None and width <= above < width + max(request.limits[row] for row in rows)


def _by_frequencies(runner: ModelRunner, request: SlotRequest) -> Iterable[list[int]]:
    """Group the rows: short throughout, long throughout, or first one and then the other."""
    above, groups = rope_scaling.threshold(runner.inner.config), dict[tuple[bool, bool], list[int]]()
    for row, (prompt, limit) in enumerate(zip(request.prompts, request.limits, strict=True)):
        long = (len(prompt) > above, len(prompt) + limit > above) if above else (False, False)
        groups.setdefault(long, []).append(row)
    return groups.values()


def _bands(runner: ModelRunner, request: SlotRequest, rows: list[int]) -> Iterator[tuple[list[int], int]]:
    """Yield rows of like lengths, longest first, and how many of them the KV cache has room for at once."""
    widths = {row: request.width(family) for family in request.by_family(rows) for row in family}
    rows = sorted(widths, key=lambda row: -widths[row])
    while rows:
        width = widths[rows[0]]
        count = room_for(runner, width, len(rows))
        alike = len(rows) if count == MAX_ROWS else sum(widths[row] >= BAND * width for row in rows)
        band, rows = rows[: max(count, alike)], rows[max(count, alike) :]
        for part in _by_pool(runner, request, sorted(band, key=lambda row: list(request.prompts[row]))):
            yield part, room_for(runner, width, len(part), sum(request.prefixes(part).values()))


def _by_pool(runner: ModelRunner, request: SlotRequest, rows: list[int]) -> Iterator[list[int]]:
    """Cut sorted rows into runs whose prefixes take at most half of the KV cache."""
    room, part, held, size = _tokens_that_fit(runner) // 2, list[int](), set[int](), 0
    most = MOST_MASKED_PREFIXES if decode_options.masks_on_a_gpu(runner) else len(rows)
    for row in rows:
        if (shared := request.shared.get(row)) and shared.prefix not in held:
            if held and (size + shared.length > room or len(held) == most):
                yield part
                part, held, size = [], set(), 0
            held.add(shared.prefix)
            size += shared.length
        part.append(row)
    yield part


def _tokens_that_fit(runner: ModelRunner) -> int:
    weight, values = runner.model.get_input_embeddings().weight, shapes.cached_values(runner.inner.config)
    budget = hardware.free_bytes(weight.device) // 3 if weight.is_cuda else shapes.CPU_CACHE_BYTES
    return budget // (values * hardware.product_dtype(weight).itemsize)


def room_for(runner: ModelRunner, width: int, rows: int, pool: int = 0) -> int:
    """Return how many of these rows of `width` tokens the KV cache can hold at once, beside a `pool` of prefixes."""
    return max(1, min(MAX_ROWS, rows, (_tokens_that_fit(runner) - pool) // width))


def _own_generate(runner: ModelRunner, request: SlotRequest, rows: list[int], cached: bool) -> None:
    prompts, stop = [request.prompts[row] for row in rows], min(request.stops)

    def pick(logits: torch.Tensor) -> torch.Tensor:
        places = [place for place, row in enumerate(rows) if not request.has_ended(row)]
        going, picked = [rows[place] for place in places], dict[int, int]()
        if going:
            picked = dict(zip(going, request.pick(logits[places], going), strict=True))
        for row, token in picked.items():
            request.extend(row, [token])
        return torch.tensor([picked.get(row, max(stop, 0)) for row in rows], device=logits.device)

    hf_generate.run(runner, prompts, max(request.limits[row] for row in rows), request.stops, cached, pick)
    request.advance(sum(map(len, prompts)))
