"""Generates one reply at a time, with what the engine lacks: logit bias, all penalties, and log-probabilities."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from snaketune.compute.runner import ModelRunner
from snaketune.data.messages import Completion, TokenLogProb
from snaketune.inference.engine import hf_generate
from snaketune.inference.engine.guide import guide_for
from snaketune.inference.engine.sampling import sampler_for
from snaketune.inference.request import Request, SamplingParams
from snaketune.inference.token_model import OnTokens
from snaketune.tokens import image_ids


def is_needed(params: SamplingParams) -> bool:
    """Tell whether the engine would ignore one of the parameters. It penalizes repetition only when it samples."""
    if params.is_greedy and params.repetition_penalty != 1:
        return True
    return bool(params.logit_bias or params.presence_penalty or params.frequency_penalty) or params.logprobs is not None


def generate(
    runner: ModelRunner, requests: Sequence[Request], params: SamplingParams, stops: Sequence[int], on_tokens: OnTokens
) -> list[Completion]:
    """Do what `TokenModel.generate` says, for one request after another."""
    return [_generate(runner, each, params, stops, partial(on_tokens, number)) for number, each in enumerate(requests)]


@torch.no_grad()
def _generate(
    runner: ModelRunner,
    request: Request,
    params: SamplingParams,
    stops: Sequence[int],
    on_token: Callable[[Completion, bool], None],
) -> Completion:
    ids, logprobs = list[int](), list[TokenLogProb]()
    sampler = sampler_for(params._replace(repetition_penalty=1), [request.seed])
    guide = guide_for([request], stops)

    def so_far() -> Completion:
        return Completion(
            ids=ids, stopped=ids[-1] in stops, logprobs=logprobs, log_prob=guide.log_prob(0) if guide else None
        )

    def pick(logits: torch.Tensor) -> torch.Tensor:
        adjusted = _penalized(logits[0].float().clone(), params, request.prompt, ids)[None]
        adjusted = guide.masked(adjusted, [0]) if guide else adjusted
        picked = sampler.pick(adjusted, [0], []) if sampler else adjusted.argmax(-1)
        ids.append(token := guide.accept([0], adjusted, picked)[0] if guide else int(picked))
        if params.logprobs is not None and token not in stops:
            every = logits[0].float().log_softmax(-1)
            values, tokens = (part.tolist() for part in every.topk(params.logprobs))
            logprobs.append(TokenLogProb(token, every[token].item(), list(zip(tokens, values, strict=True))))
        on_token(so_far(), token in stops or len(ids) >= request.max_tokens)
        return torch.tensor([token], device=logits.device)

    cached = hf_generate.choose(runner, request.prompt, stops).cached
    hf_generate.run(runner, [request.prompt], request.max_tokens, stops, cached, pick)
    return so_far()


def _penalized(logits: torch.Tensor, params: SamplingParams, prompt: list[int], reply: list[int]) -> torch.Tensor:
    """Apply the penalties and the bias to one token's logits, in place."""
    if (penalty := params.repetition_penalty) != 1:
        seen = torch.tensor([*image_ids.text_of(prompt), *reply], device=logits.device).unique()
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    if reply and (params.frequency_penalty or params.presence_penalty):
        said, counts = torch.tensor(reply, device=logits.device).unique(return_counts=True)
        logits[said] -= counts * params.frequency_penalty + params.presence_penalty
    if bias := params.logit_bias:
        logits[list(bias)] += torch.tensor(list(bias.values()), device=logits.device)
    return logits
