"""Reads the widths of a model's layers from its config. They may differ from layer to layer."""

from typing import NamedTuple

from transformers import PreTrainedConfig

CPU_CACHE_BYTES = 600_000_000
"""The most that the KV cache of generation takes on a CPU."""


class Layer(NamedTuple):
    """The widths of one decoder layer."""

    hidden: int
    queries: int
    keys: int
    """Of all heads together, as `queries` is."""
    inner: int
    """Of the MLP, or of the experts that one token meets."""
    experts: int
    """How many of them a token meets."""


def layers(config: PreTrainedConfig) -> list[Layer]:
    text = config.get_text_config()
    if text.is_heterogeneous:
        return [_layer(each) for each in text.per_layer_config]
    return [_layer(text)] * _first(text, "num_hidden_layers", "num_layers", "decoder_layers", otherwise=1)


def _first(config: PreTrainedConfig, *names: str, otherwise: int) -> int:
    """Return the first of these settings that the config has. Of a list with one for each layer, the largest."""
    values = (getattr(config, name, None) for name in names)
    value = next((each for each in values if each), otherwise)
    return max(value) if isinstance(value, list | tuple) else value


def _layer(config: PreTrainedConfig) -> Layer:
    hidden = _first(config, "hidden_size", "d_model", otherwise=1)
    heads = _first(config, "num_attention_heads", otherwise=1)
    width = _first(config, "qk_head_dim", "head_dim", otherwise=hidden // heads)
    experts = _first(config, "num_experts_per_tok", otherwise=0)
    inner = _first(config, "intermediate_size", otherwise=4 * hidden)
    if experts:
        shared = _first(config, "shared_expert_intermediate_size", otherwise=0)
        inner = experts * _first(config, "moe_intermediate_size", otherwise=inner) + shared
    return Layer(hidden, heads * width, _first(config, "num_key_value_heads", otherwise=heads) * width, inner, experts)


def cached_values(config: PreTrainedConfig) -> int:
    """Return how many values the KV cache holds for each token."""
    return sum(2 * layer.keys for layer in layers(config))
