"""Checks that a release holds nothing that must not leave the workspace: at the export, and again at the push."""

from pathlib import Path

from huggingface_hub import constants, get_token

from snaketune.build import stamps
from snaketune.config.hub import ADAPTER_CONFIG, hub_model
from snaketune.errors import UserError
from snaketune.system.files import files_under, read_json

TEXT_FILES = (".json", ".jinja", ".txt", ".md", ".py", ".tiktoken", ".gbnf")


def screen(name: str, folder: Path, pushed: bool) -> None:
    """Refuse a folder that holds a token, a local path or a pickle, or an adapter that nobody could load.

    A template or a tokenizer's settings come from the user's own files, and may hold anything.
    """
    adapter = folder / ADAPTER_CONFIG
    if pushed and adapter.is_file() and not hub_model(read_json(adapter)["base_model_name_or_path"]):
        raise UserError(
            f"releases.{name}.adapter: the weights below it are not on the Hub, so nobody could load it. Remove this."
        )
    secrets = {"your Hub token": get_token() or ""}
    if pushed:
        secrets |= {"this workspace's path": f"{Path.cwd()}/", "a path in your Hub cache": str(constants.HF_HUB_CACHE)}
    for file in (file for file in files_under(folder) if file.name != stamps.NAME):
        text = file.read_bytes() if file.suffix in TEXT_FILES or file.name == "Modelfile" else b""
        if found := next((what for what, words in secrets.items() if len(words) > 12 and words.encode() in text), None):
            raise UserError(f"releases.{name}: {file.name} holds {found}. Remove it from the base or the template.")
        if file.suffix not in (*TEXT_FILES, ".safetensors", ".model", ".gguf") and file.name != "Modelfile":
            raise UserError(f"releases.{name}: {file.name} is neither text nor safetensors, so it is not released.")
