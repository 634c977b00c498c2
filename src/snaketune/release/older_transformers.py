"""Rewrites a saved config and tokenizer so that transformers 4.57 reads what 5 does, which reads them as before."""

from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from snaketune.errors import UserError
from snaketune.system.files import read_json, write_json
from snaketune.tokens.loading import load_tokenizer

LOWEST, OLDEST = "min_transformers_version", "4.57.6"
"""The key of config.json that names the lowest version known to read it right, and the lowest that is tried."""
BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
"""What 4.57 reads beside `rope_scaling`, and 5 inside `rope_parameters`."""
THETAS = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "olmo3": ("rope_theta", "rope_theta"),
}
"""Where layers that see everything and windowed ones each have a theta: its names in 4.57."""
LAYER_TYPES = {"granitemoehybrid": {"linear_attention": "mamba", "full_attention": "attention"}}
REBUILT = ("TokenizersBackend", "LlamaTokenizer")
"""4.57 lacks the one class, and builds the other anew from a SentencePiece file."""
TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
PROBE = " One  two\n\n\t3456 it's Ünï 字 🙂 "


def config(folder: Path, trust_remote_code: bool) -> None:
    """Give config.json both versions' spellings, and the lowest version that is known to read it right."""
    file, read = folder / "config.json", AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    saved = read_json(file)
    checked = set(saved.get("architectures") or ["none"]) <= same_under_oldest() and "auto_map" not in saved
    write_json(file, _in_both_spellings(saved, read) | {LOWEST: OLDEST if checked else installed()})


def same_under_oldest() -> set[str]:
    """Return the architectures whose tiny models give the same logits under `OLDEST` as under today's version."""
    return set(Path(__file__).with_name("same_under_4_57.txt").read_text().split())


def installed() -> str:
    """Return the version of transformers that has trained, evaluated and checked the model."""
    return transformers.__version__


def _in_both_spellings(saved: dict[str, Any], read: PreTrainedConfig) -> dict[str, Any]:
    for name, part in saved.items():
        if isinstance(part, dict) and isinstance(getattr(read, name, None), PreTrainedConfig):
            saved[name] = _in_both_spellings(part, getattr(read, name))
    if (words := LAYER_TYPES.get(read.model_type)) and saved.get("layer_types"):
        saved["layer_types"] = [words.get(each, each) for each in saved["layer_types"]]
    renamed = {old: saved[new] for old, new in read.attribute_map.items() if new in saved}
    if saved.get("dtype"):
        renamed["torch_dtype"] = saved["dtype"]
    return renamed | saved | _rope(saved, read.model_type)


def _rope(saved: dict[str, Any], family: str) -> dict[str, Any]:
    rope = saved.get("rope_parameters") or {}
    if "rope_theta" not in rope:  # it differs by the kind of layer
        if family not in THETAS:
            return {}
        full, local = rope["full_attention"], rope["sliding_attention"]
        thetas = {THETAS[family][1]: local["rope_theta"], THETAS[family][0]: full["rope_theta"]}
        return _rope({"rope_parameters": full}, family) | thetas
    found = {name: rope[name] for name in BESIDE_SCALING if name in rope}
    scaling = {name: value for name, value in rope.items() if name not in found}
    if family.startswith("gpt_neox"):
        found |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope.get("partial_rotary_factor", 1.0)}
    if rope.get("rope_type") == "longrope" and family in ("phi3", "phi4_multimodal"):  # they take these three alone
        scaling = {"type": "longrope", "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    plain = scaling.get("rope_type") in ("default", "axial") and scaling.keys() <= {"rope_type", "type"}
    return found | {"rope_scaling": None if plain else scaling}


def tokenizer(folder: Path, trust_remote_code: bool, response_template: dict[str, Any] | None) -> None:
    """Give tokenizer_config.json the older spellings, and check that the tokens stay the same."""
    file, before = folder / "tokenizer_config.json", load_tokenizer(folder, trust_remote_code)
    saved = {name: value for name, value in read_json(file).items() if name not in ("is_local", "local_files_only")}
    if isinstance(saved.get("extra_special_tokens"), list):
        saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
    if named := saved.pop("model_specific_special_tokens", None):
        saved["extra_special_tokens"] = named
    if saved.get("tokenizer_class") in REBUILT and "auto_map" not in saved:
        saved |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": before.model_input_names}
    splitter = read_json(folder / "tokenizer.json").get("pre_tokenizer") or {}
    if "add_prefix_space" in splitter:  # 4.57 puts the setting, or its default, in the place of the file's
        saved["add_prefix_space"] = splitter["add_prefix_space"]
    saved["added_tokens_decoder"] = {
        str(number): {field: getattr(token, field) for field in TOKEN_FIELDS}
        for number, token in before.added_tokens_decoder.items()
    }
    if response_template:
        saved["response_template"] = response_template
    write_json(file, saved)
    if _habits(load_tokenizer(folder, trust_remote_code)) != _habits(before):
        raise UserError(
            f"{type(before).__name__} gives other tokens once its settings are spelt for transformers 4.57 too. "
            "Use the model's own folder in results/models."
        )


def _habits(loaded: PreTrainedTokenizerBase) -> list[Any]:
    ids = loaded(PROBE + PROBE.join(list(loaded.get_added_vocab())[:50]))["input_ids"]
    return [ids, loaded.decode(ids), loaded.special_tokens_map, len(loaded)]
