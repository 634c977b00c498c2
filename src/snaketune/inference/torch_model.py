"""A transformers model behind the interface over tokens: saved weights, or a model in training."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from snaketune.compute import image_check, no_grad, self_check
from snaketune.compute.runner import ModelRunner
from snaketune.data.messages import Completion
from snaketune.inference import engine, frozen_model, unbatched
from snaketune.inference.engine.buffers import Kept
from snaketune.inference.engine.guide import guide_for
from snaketune.inference.engine.sampling import sampler_for
from snaketune.inference.request import Request, SamplingParams
from snaketune.inference.token_model import Advance, OnTokens
from snaketune.models import hardware, loading
from snaketune.models.types import is_reward_model
from snaketune.terminal import Progress
from snaketune.tokens.store import Tokens


class TorchModel:
    """A `TokenModel` that runs in this process, on the engine."""

    def __init__(self, source: loading.Weights | ModelRunner, batched: bool = True, room_to_keep: float = 0) -> None:
        """Weights are loaded and checked at their first use. A runner stays on the paths that it has.

        Unless it is `batched`, each reply is generated alone, by the model's own forward pass.
        A model in training keeps its CUDA graphs from call to call, if they need at most `room_to_keep` bytes.
        """
        self.kept = Kept(room_to_keep) if room_to_keep > 0 else None
        self.source, self.batched, self.is_checked = source, batched, isinstance(source, ModelRunner)
        self.is_reward_model = (
            source.reward_model if isinstance(source, loading.Weights) else is_reward_model(source.model)
        )

    @cached_property
    def runner(self) -> ModelRunner:
        if isinstance(self.source, loading.Weights):
            return frozen_model.load(self.source, hardware.for_evaluation())
        return self.source

    @property
    def device(self) -> str:
        return str(hardware.for_evaluation())

    @property
    def parameters(self) -> int:
        return self.runner.inner.num_parameters()  # transformers' own count allows for 4-bit ones

    def load(self, sample: Sequence[Tokens] = ()) -> None:
        runner = self.runner
        if sample and not self.is_checked:
            self_check.enable_fast_paths(runner, sample)
            self.is_checked = True
        image_check.require(runner, (each.ids for each in sample))

    def load_for(self, requests: Sequence[Request]) -> None:
        """Load the model, with the first prompts as its sample."""
        self.load([Tokens(np.array(each.prompt), np.zeros(0)) for each in requests[:2]])
        image_check.require(self.runner, (each.prompt for each in requests))

    def generate(
        self,
        requests: Sequence[Request],
        params: SamplingParams,
        stops: Sequence[int],
        on_tokens: OnTokens = lambda *_: None,
        quiet: bool = True,
    ) -> list[Completion]:
        if not self.batched or unbatched.is_needed(params):
            image_check.require(self.runner, (each.prompt for each in requests))
            return unbatched.generate(self.runner, requests, params, stops, on_tokens)
        self.load_for(requests)
        prompts, limits = [each.prompt for each in requests], [each.max_tokens for each in requests]
        progress = None if quiet else Progress("replies", sum(map(len, prompts)) + sum(limits), as_share=True)
        so_far, guide = [list[int]() for _ in requests], guide_for(requests, stops)

        def completion(number: int) -> Completion:
            ids = so_far[number]
            return Completion(ids=ids, stopped=ids[-1] in stops, log_prob=guide.log_prob(number) if guide else None)

        def extend(number: int, new: list[int]) -> None:
            if new:
                so_far[number].extend(new)
                on_tokens(number, made := completion(number), made.stopped or len(made.ids) >= limits[number])

        sampler = sampler_for(params, [each.seed for each in requests])
        advance, groups = progress.advance if progress else lambda _: None, [each.prefix_group for each in requests]
        engine.generate(self.runner, prompts, limits, stops, advance, sampler, extend, groups, guide, self.kept)
        return list(map(completion, range(len(requests))))

    def log_probs(self, sequences: Sequence[Tokens], advance: Advance = lambda _: None) -> np.ndarray:
        self.load(sequences)
        return no_grad.summed_log_probs(self.runner, sequences, advance)
