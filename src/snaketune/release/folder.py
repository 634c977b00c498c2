"""What a folder needs beside its weights, for other programs to serve it as it was trained."""

from pathlib import Path
from typing import Any

from snaketune.models import loading
from snaketune.release import portable
from snaketune.stages.files import read_json, write_json
from snaketune.tokens import response_templates, templates

SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
GENERATION = "generation_config.json"


def sampling_defaults(base: loading.Weights) -> dict[str, Any]:
    files = [folder / GENERATION for folder in (base.folder, base.adapter) if folder]
    given = {name: value for file in files if file.is_file() for name, value in read_json(file).items()}
    return {name: given[name] for name in SAMPLING if given.get(name) is not None}


def finish(folder: Path, weights: loading.Weights, sampling: dict[str, Any]) -> None:
    tokenizer, trusts = templates.load_tokenizer(folder, weights.trust_remote_code), weights.trust_remote_code
    if (folder / "config.json").is_file():
        portable.config(folder, trusts)
    if weights.reward_model:
        portable.tokenizer(folder, trusts, None)
        return
    portable.tokenizer(folder, trusts, response_templates.of(tokenizer, loading.stop_ids(folder)))
    ids = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": templates.padding_id(tokenizer)}
    own = {name: each for name, each in ids.items() if each is not None}
    write_json(
        folder / GENERATION,
        sampling | own | {"eos_token_id": response_templates.stops(tokenizer, loading.stop_ids(folder))},
    )
