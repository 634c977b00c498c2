"""The type of a model, and the way into its wrappers. A tokenizer's is transformers' own `PreTrainedTokenizerBase`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig

    class LanguageModel(torch.nn.Module):
        """A transformers model, bare or in PEFT's wrapper, sharded or not.

        mypy does not read transformers, so the members that snaketune uses are declared here. Any other is taken for
        a tensor or a submodule, and cannot be used as anything else. DDP's wrapper has none of them: its type is
        `torch.nn.Module`, and `unwrapped` gives the model inside.
        """

        config: PreTrainedConfig
        generation_config: GenerationConfig
        device: torch.device
        dtype: torch.dtype
        base_model: "LanguageModel"
        base_model_prefix: str
        score: torch.nn.Linear
        """Of a reward model."""
        get_input_embeddings: Callable[[], torch.nn.Embedding]
        get_output_embeddings: Callable[[], torch.nn.Linear]
        """A reward model gives None."""
        all_tied_weights_keys: dict[str, str]
        get_parameter_or_buffer: Callable[[str], torch.Tensor]
        activation_checkpointing_enable: Callable[..., None]
        can_generate: Callable[[], bool]
        generate: Callable[..., torch.Tensor]
        num_parameters: Callable[..., int]
        resize_token_embeddings: Callable[..., torch.nn.Embedding]
        save_pretrained: Callable[..., None]
        enable_input_require_grads: Callable[[], None]
        # Of FSDP's:
        reshard: Callable[[], None]
        # Of PEFT's wrapper:
        peft_config: dict[str, Any]
        get_base_model: Callable[[], "LanguageModel"]
        merge_and_unload: Callable[..., "LanguageModel"]
        unload: Callable[[], "LanguageModel"]

else:
    LanguageModel = torch.nn.Module


def unwrapped(model: torch.nn.Module) -> LanguageModel:
    """Return the transformers model inside DDP's and PEFT's wrappers. An adapter's layers are still in it."""
    inner: Any = getattr(model, "module", model)
    return inner.get_base_model() if hasattr(inner, "get_base_model") else inner


def is_reward_model(model: torch.nn.Module) -> bool:
    return hasattr(unwrapped(model), "score")
