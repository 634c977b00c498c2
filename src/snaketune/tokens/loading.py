"""Loads a model folder's tokenizer, and reads how many tokens the model takes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from snaketune.errors import UserError, first_line
from snaketune.system.files import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(folder: Path, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """Load a folder's fast tokenizer, or stop with a message."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise cannot_load(f"the tokenizer in {folder}", error) from error
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UserError(f"{folder}: has no usable tokenizer. Save one there with tokenizer.save_pretrained.")
    tokenizer.init_kwargs["local_files_only"] = False  # it is saved, and would follow HF_HUB_OFFLINE
    return tokenizer


def padding_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the padding token's id, or that of the end of text if there is none."""
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def cannot_load(what: str, error: Exception) -> UserError:
    """Word a library's failure to load a tokenizer or model as an error for the user."""
    if "trust_remote_code" in str(error):
        return UserError(f"{what} needs its own code. Read that code, then set `trust_remote_code: true` on the model.")
    return UserError(f"cannot load {what}: {first_line(error)[:300].rstrip('.')}. Check that the files are whole.")


def context_length(base: Path) -> int | None:
    """Return the most tokens that a base takes, if its config says."""
    config = read_json(base / "config.json")
    config = config.get("text_config") or config
    return next((config[key] for key in ("max_position_embeddings", "n_positions") if config.get(key)), None)
