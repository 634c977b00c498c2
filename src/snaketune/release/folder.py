"""What a folder needs beside its weights, for other programs to serve it as it was trained and measured."""

from pathlib import Path

from snaketune.models import loading
from snaketune.release import chat_template, older_transformers
from snaketune.release.prompt import Defaults
from snaketune.system.files import write_json
from snaketune.tokens import response_templates, templates

GENERATION = "generation_config.json"


def finish(folder: Path, weights: loading.Weights, defaults: Defaults, context: int) -> None:
    """Write the template, the settings for other versions of transformers, and the evals' greedy decoding."""
    tokenizer, trusts = templates.load_tokenizer(folder, weights.trust_remote_code), weights.trust_remote_code
    if (folder / "config.json").is_file():
        older_transformers.config(folder, trusts)
    if weights.reward_model:
        older_transformers.tokenizer(folder, trusts, None)
        return
    chat_template.write(folder, tokenizer, defaults)
    older_transformers.tokenizer(folder, trusts, response_templates.reply_format(tokenizer, loading.stop_ids(folder)))
    ids = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": templates.padding_id(tokenizer)}
    own = {name: each for name, each in ids.items() if each is not None}
    stops = response_templates.stops(tokenizer, loading.stop_ids(folder))
    write_json(folder / GENERATION, {"do_sample": False, "max_length": context} | own | {"eos_token_id": stops})
