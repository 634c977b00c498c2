"""Writes a model as a folder that plain transformers, PEFT or another project's server loads."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from snaketune.build import stamps
from snaketune.build.keys import NOT_WEIGHTS
from snaketune.config.hub import ADAPTER_CONFIG
from snaketune.errors import UserError
from snaketune.inference.saved_model import weights_for
from snaketune.models import adapters, hardware, loading, quantization, saving
from snaketune.models.loaded import LoadedModel
from snaketune.models.resolved import MERGED_START, ResolvedModel
from snaketune.release import chat_template, older_transformers, request_defaults, verify
from snaketune.release.resolved import ResolvedRelease
from snaketune.system import links
from snaketune.system.files import discard, read_json, write_json
from snaketune.tokens import response_templates
from snaketune.tokens.image_processor import ImageProcessor
from snaketune.tokens.loading import context_length, load_tokenizer, padding_id

GENERATION = "generation_config.json"
TENSORS = re.compile(r"model.*\.safetensors(\.index\.json)?|config\.json")
NOT_LORA = ("trainable_token_indices", "modules_to_save")


def write_release(subject: ResolvedRelease, out: Path) -> tuple[torch.dtype, list[str]]:
    """Write all that transformers loads, and verify it. Return its dtype, and what a user of it must know."""
    name, release, model = subject.name, subject.spec, subject.model
    weights, base, rows = loading.trained_weights(model), loading.base_weights(model), verify.sample(model.tokens)
    if release.adapter and not weights.adapter:
        raise UserError(f"releases.{name}.adapter: '{model.name}' has no adapter. Remove this, or give it `lora:`.")
    shipped = (
        replace(weights, adapter=out)
        if release.adapter
        else replace(weights, folder=out, adapter=None, quantized=False)
    )

    def excess(dtype: torch.dtype) -> float | None:
        loaded = _load(weights, torch.float32)
        expected = verify.log_probs(loaded, rows)
        if weights.adapter and not release.adapter:
            loaded = adapters.merged(loaded)
            if gap := verify.excess(verify.log_probs(loaded, rows), expected, rows, is_16_bit=False):
                raise _differs(name, gap, f"Use {model.folder} as it is")
        if rewritten := not release.adapter and bool(weights.adapter or saving.dtype_of(weights.folder) != dtype):
            saving.cast(loaded.model, dtype, base.folder)
            saving.save(loaded.model, out, source=weights.folder)
        del loaded
        _copy_files(model.folder, out, with_weights=not rewritten)
        _finish(out, model, weights, [each.result for each in subject.evaluated])
        return verify.excess(verify.log_probs(_load(shipped, dtype), rows), expected, rows, dtype != torch.float32)

    notes = _about_adapter(model.folder) if release.adapter else []
    is_exact = release.adapter or model.spec.qat  # 16 bits would move some weights to another step of qat's grid
    dtype = getattr(torch, release.dtype or "float32") if release.dtype or is_exact else saving.dtype_of(base.folder)
    if (gap := excess(dtype)) and not release.dtype and dtype != torch.float32:
        notes = [f"It is in float32, since its base's {dtype_name(dtype)} changed its log-probabilities by {gap:.2g}."]
        discard(out)
        out.mkdir()
        gap = excess(dtype := torch.float32)
    if gap:
        raise _differs(name, gap, "Set `dtype: float32`" if dtype != torch.float32 else f"Use {model.folder} as it is")
    return dtype, notes


def write_for_server(model: ResolvedModel, tokenizer: PreTrainedTokenizerBase, out: Path) -> None:
    """Write any model of the config with the weights that evaluation reads, and a release's template and decoding."""
    weights = weights_for(model, bool(model.spec.data))
    if model.spec.data and not weights.adapter:
        _copy_files(model.folder, out, with_weights=True)
    else:
        loaded = _load(weights, torch.float32)
        loaded = adapters.merged(loaded) if weights.adapter else loaded
        if quantization.are_in(loaded.model):  # a base that was published so
            quantization.expand(loaded, torch.float32)
        loaded.model.generation_config.eos_token_id = loading.stops_of(weights) or None
        saving.cast(loaded.model, hardware.for_evaluation().dtype, weights.folder)
        saving.save(loaded.model, out, source=weights.folder)
    tokenizer.save_pretrained(out)
    if weights.processor:
        ImageProcessor(weights.processor).save(out)
    elif weights.adapter:
        saving.copy_side_files(weights.adapter, out)
    _finish(out, model, weights, [])


def _finish(folder: Path, model: ResolvedModel, weights: loading.Weights, evaluated: Iterable[Path]) -> None:
    """Write what other programs need beside the weights, to serve the model as it was trained and measured.

    That is the template, the settings for other versions of transformers, and the evals' greedy decoding.
    """
    saving.copy_side_files(weights.folder, folder)
    tokenizer, trusts = load_tokenizer(folder, weights.trust_remote_code), weights.trust_remote_code
    if (folder / "config.json").is_file():
        older_transformers.config(folder, trusts)
    if weights.reward_model:
        older_transformers.tokenizer(folder, trusts, None)
        return
    chat_template.write(folder, tokenizer, request_defaults.defaults_of(request_defaults.training_rows(model)))
    older_transformers.tokenizer(folder, trusts, response_templates.reply_format(tokenizer, loading.stop_ids(folder)))
    ids = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": padding_id(tokenizer)}
    own = {name: each for name, each in ids.items() if each is not None}
    stops = response_templates.stops(tokenizer, loading.stop_ids(folder))
    context = request_defaults.context_for(model, evaluated, context_length(weights.folder))
    write_json(folder / GENERATION, {"do_sample": False, "max_length": context} | own | {"eos_token_id": stops})


def _copy_files(result: Path, out: Path, with_weights: bool) -> None:
    """Copy a model's result, without the record of its training."""
    for file in (stamps.read(result) or {})["files"]:
        wanted = with_weights or not (file.startswith("adapter_") or TENSORS.fullmatch(file))
        if wanted and file not in NOT_WEIGHTS and not file.startswith(f"{MERGED_START}/"):
            links.copy(result / file, out / file)


def _load(weights: loading.Weights, dtype: torch.dtype) -> LoadedModel:
    return loading.load(weights, hardware.detect(bf16=False), dtype)


def _about_adapter(result: Path) -> list[str]:
    held = [f"`{key}`" for key in NOT_LORA if read_json(result / ADAPTER_CONFIG).get(key)]
    return [f"vLLM loads no adapter that has {' or '.join(held)}, as this one does. Merge it first."] if held else []


def _differs(name: str, gap: float, fix: str) -> UserError:
    return UserError(f"releases.{name}: the export's scores differ from the model's by {gap:.2g}. {fix}.")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
