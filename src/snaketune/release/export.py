"""The release stage: one folder that plain transformers or PEFT loads, proven to compute what was evaluated."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from snaketune.build import stamps
from snaketune.build.keys import NOT_WEIGHTS
from snaketune.config.hub import ADAPTER_CONFIG
from snaketune.data.records import Row
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.models import adapters, hardware, loading, saving
from snaketune.release import folder, model_card, prompt, screening, usage, verify
from snaketune.release.gguf import verdicts
from snaketune.release.ollama import known_tools, modelfile
from snaketune.system import links
from snaketune.system.files import discard, read_json, write_text
from snaketune.terminal import say
from snaketune.tokens import templates
from snaketune.tokens.prepare import context_length

TENSORS = re.compile(r"model.*\.safetensors(\.index\.json)?|config\.json")
NOT_LORA = ("trainable_token_indices", "modules_to_save")


def export(subject: model_card.Subject, out: Path) -> None:
    dtype, notes = weights_of(subject, out)
    defaults = prompt.defaults_of(prompt.training_rows(subject.model))
    if passed := [each for each in verdicts.judge_files(subject.name, subject.spec) if not each.failed]:
        for each in passed:
            links.copy(each.result / verdicts.FILE, out / each.name)
        tokenizer = templates.load_tokenizer(out, subject.model.trusts_code)
        generation, known = read_json(out / folder.GENERATION), known_tools.in_rows(_rows(subject))
        for_ollama = modelfile.build(passed[0].name, tokenizer, generation, known, defaults.system)
        write_text(out / "Modelfile", for_ollama.text)
        notes += for_ollama.notes
    write_text(out / "README.md", f"{model_card.text(subject)}\n{usage.text(out, defaults, notes)}")
    screening.screen(subject.name, out, pushed=subject.spec.hub is not None)
    say(f"exported {subject.model.name} in {_spelt(dtype)}, and reloaded it to the same scores")
    for note in notes:
        say(f"warning: {note}")


def weights_of(subject: model_card.Subject, out: Path) -> tuple[torch.dtype, list[str]]:
    """Writes and checks all that transformers loads. Returns its dtype, and what a user of it must know."""
    name, release, model = subject.name, subject.spec, subject.model
    weights, base, rows = loading.trained_weights(model), loading.base_weights(model), verify.sample(model.tokens)
    if release.adapter and not weights.adapter:
        raise UserError(f"releases.{name}.adapter: '{model.name}' has no adapter. Remove this, or give it `lora:`.")
    defaults = prompt.defaults_of(prompt.training_rows(model))
    context = prompt.context_for(model, [each.result for each in subject.evaluated], context_length(weights.folder))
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
            if gap := verify.excess(verify.log_probs(loaded, rows), expected, rows, half=False):
                raise _differs(name, gap, f"Use {model.folder} as it is")
        if rewritten := not release.adapter and bool(weights.adapter or saving.dtype_of(weights.folder) != dtype):
            saving.cast(loaded, dtype, base.folder)
            loading.save(loaded, out, source=weights.folder)
        del loaded
        copy_files(model.folder, out, with_weights=not rewritten)
        saving.copy_side_files(weights.folder, out)
        folder.finish(out, weights, defaults, context)
        return verify.excess(verify.log_probs(_load(shipped, dtype), rows), expected, rows, dtype != torch.float32)

    notes = _about_adapter(model.folder) if release.adapter else []
    dtype = (
        getattr(torch, release.dtype or "float32") if release.dtype or release.adapter else saving.dtype_of(base.folder)
    )
    if (gap := excess(dtype)) and not release.dtype and dtype != torch.float32:
        notes = [f"It is in float32, since its base's {_spelt(dtype)} changed its log-probabilities by {gap:.2g}."]
        discard(out)
        out.mkdir()
        gap = excess(dtype := torch.float32)
    if gap:
        raise _differs(name, gap, "Set `dtype: float32`" if dtype != torch.float32 else f"Use {model.folder} as it is")
    return dtype, notes


def copy_files(result: Path, out: Path, with_weights: bool) -> None:
    """Of a model's result, without the record of its training."""
    for file in (stamps.read(result) or {})["files"]:
        wanted = with_weights or not (file.startswith("adapter_") or TENSORS.fullmatch(file))
        if wanted and file not in NOT_WEIGHTS and not file.startswith(f"{loading.MERGED_START}/"):
            links.copy(result / file, out / file)


def _rows(subject: model_card.Subject) -> Iterator[Row]:
    """Yield the training rows of the model's datasets, replayed ones too."""
    for data in subject.model.datasets.values():
        yield from read_rows(data / "train.jsonl")


def _load(weights: loading.Weights, dtype: torch.dtype) -> Any:
    return loading.load(weights, hardware.detect(bf16=False), dtype)


def _about_adapter(result: Path) -> list[str]:
    held = [f"`{key}`" for key in NOT_LORA if read_json(result / ADAPTER_CONFIG).get(key)]
    return [f"vLLM loads no adapter that has {' or '.join(held)}, as this one does. Merge it first."] if held else []


def _differs(name: str, gap: float, fix: str) -> UserError:
    return UserError(f"releases.{name}: the export's scores differ from the model's by {gap:.2g}. {fix}.")


def _spelt(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
