"""The private and undocumented parts of TRL that GRPO uses: what it sends to vLLM, and its table of replies."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

NamedWeights = Iterable[tuple[str, torch.Tensor]]


def vllm_generation(**options: Any) -> Any:
    """Start TRL's `VLLMGeneration`, which `trl.generation` exports only where vLLM is installed."""
    from trl.generation.vllm_generation import VLLMGeneration

    return VLLMGeneration(**options)


def rewrite_sent_weights(generation: Any, rewrite: Callable[[NamedWeights], NamedWeights]) -> None:
    """Pass the weights that a `VLLMGeneration` sends to vLLM through a function."""
    sent = generation._iter_named_params
    generation._iter_named_params = lambda: rewrite(sent())


def server_logprobs_mode(generation: Any) -> str:
    """Ask a `VLLMGeneration`'s server for its `--logprobs-mode`. Only the first rank has a connection."""
    return generation.vllm_client.get_server_info()["model_config"]["logprobs_mode"]


def without_secrets(table: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Blot out keys and tokens, and the values of environment variables that are named like them."""
    from trl.trainer.utils import redact_secrets

    return redact_secrets(table)


def print_completions(table: dict[str, list[Any]], rewards: list[str], step: int, rows: int | None) -> None:
    """Print so many rows of a table with the columns `prompt`, `completion`, `advantage`, the rewards' and others."""
    from trl.trainer.utils import print_prompt_completions_sample

    others = dict(table)
    prompts, completions, advantages = (others.pop(name) for name in ("prompt", "completion", "advantage"))
    scores = {name: others.pop(name) for name in rewards}
    print_prompt_completions_sample(prompts, completions, scores, advantages, step, rows, extra=others)
