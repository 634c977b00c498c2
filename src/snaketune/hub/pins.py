"""Hub inputs: resolved to a commit once, downloaded once, and then read without the network."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snaketune.config import lockfile
from snaketune.config.hub import ADAPTER_CONFIG, HubRef, hub_model
from snaketune.errors import UserError
from snaketune.hub import retries
from snaketune.system.files import STATE, read_json, write_json

Get = Callable[[str], Path]
Downloads = dict[str, dict[str, Path]]

MODEL_ENDINGS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
WEIGHT_ENDINGS = (".safetensors", ".bin")


@contextmanager
def explained(ref: HubRef) -> Iterator[None]:
    """Turn a failure to get a model or dataset into an error that names the fix."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if getattr(error, "errno", None) == 28:
            raise
        raise UserError(f"cannot get the {ref.kind} '{ref.repo}' from the Hub: {_advice(ref, error)}") from error


def _advice(ref: HubRef, error: Exception) -> str:
    from huggingface_hub import errors

    status, said = retries.status(error), retries.problem(error)
    folder = " No folder has that name either." if ref.kind == "model" else ""
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision '{ref.revision}'. Check what follows the @."
    if "fine-grained" in said:
        return "it is gated, and your fine-grained token may not read gated repos. Allow that in the token's settings."
    if any(isinstance(each, errors.GatedRepoError) for each in (error, error.__cause__)):
        return "it is gated. Accept its terms on its Hub page, then run `hf auth login`."
    if retries.is_full(error):
        return f"{said}. {retries.FULL}."
    if retries.busy(error):
        return f"{said}. Run again later."
    if status in (401, 403, 404):
        return (
            f"it does not exist, or is closed to you ({status}). Check the name; if private, `hf auth login`.{folder}"
        )
    return f"{said}." if status else f"{said}. Check the network, HF_ENDPOINT and HF_HUB_OFFLINE.{folder}"


def _info(ref: HubRef, revision: str) -> Any:
    from huggingface_hub import HfApi

    return retries.patiently(lambda: HfApi().repo_info(ref.repo, revision=revision, repo_type=ref.kind), retries.busy)


def _info_at(ref: HubRef, commit: str) -> Any:
    """Return a commit's listing. Some mirrors list only a branch, which will do while it stands at the commit."""
    from huggingface_hub.errors import HfHubHTTPError

    try:
        return _info(ref, commit)
    except HfHubHTTPError as error:
        if error.response.status_code != 404 or (info := _info(ref, ref.revision)).sha != commit:
            raise
        return info


def commit_of(ref: HubRef) -> str:
    """Return the pinned commit. The first call pins it, and an adapter's base too."""
    if commit := lockfile.read("hub").get(ref.pin):
        return commit
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(ref.repo, "config.json", revision=ref.revision, repo_type=ref.kind)
    if constants.HF_HUB_OFFLINE and isinstance(cached, str):
        commit = Path(cached).parent.name
    else:
        with explained(ref):
            info = _info(ref, ref.revision)
            commit, names = str(info.sha), {sibling.rfilename for sibling in info.siblings or []}
            is_adapter = ref.kind == "model" and ADAPTER_CONFIG in names and "config.json" not in names
            under = _adapted(Path(hf_hub_download(ref.repo, ADAPTER_CONFIG, revision=commit))) if is_adapter else ""
        if under and not hub_model(under) and not Path(under).is_dir():
            raise UserError(f"'{ref.repo}' is an adapter of '{under}', which is no folder here and no Hub name.")
        if (adapted := hub_model(under)) and adapted.repo != ref.repo:
            commit_of(adapted)
        if under or ref.pin in lockfile.read("adapters"):
            lockfile.write("adapters", ref.pin, under)
    lockfile.write("hub", ref.pin, commit)
    return commit


def _listing(ref: HubRef, commit: str) -> Path:
    name = hashlib.sha256(f"{ref.kind} {ref.repo} {commit} {ref.part} {ref.subset}".encode()).hexdigest()
    return STATE / "hub" / f"{name[:20]}.json"


def downloaded(ref: HubRef, commit: str) -> Downloads | None:
    """Return the local copies, if all are there. It uses no network."""
    if not (listing := _listing(ref, commit)).exists():
        return None
    groups = {group: {name: Path(p) for name, p in files.items()} for group, files in read_json(listing).items()}
    if not all(path.exists() for files in groups.values() for path in files.values()):
        return None
    return None if _lacking_weights(ref, groups) else groups


def _lacking_weights(ref: HubRef, groups: Downloads) -> str:
    if ref.kind != "model" or ref.part:
        return ""
    files = groups["model"]
    if not (weights := {name for name in files if name.endswith(WEIGHT_ENDINGS)}):
        return "its weights"
    for index in (path for name, path in files.items() if name.endswith(".index.json")):
        shards = set(read_json(index).get("weight_map", {}).values())
        if shards & weights and shards - weights:
            return min(shards - weights)
    return ""


def _has_tokenizer(names: Collection[str]) -> bool:
    return any(name.startswith(("tokenizer.", "vocab.")) or name.endswith((".model", ".tiktoken")) for name in names)


def download(ref: HubRef, choose: Callable[[list[str], Get], dict[str, list[str]]]) -> Downloads:
    """Return local copies of the files that `choose` picks from the repo's listing, in its groups."""
    commit = commit_of(ref)
    if found := downloaded(ref, commit):
        return found
    from huggingface_hub import constants, hf_hub_download

    def get(name: str) -> Path:
        return Path(hf_hub_download(ref.repo, name, repo_type=ref.kind, revision=commit))

    from_cache = constants.HF_HUB_OFFLINE and ref.kind == "model"
    with explained(ref):
        if from_cache:
            config = ADAPTER_CONFIG if lockfile.read("adapters").get(ref.pin) else "config.json"
            names = [path.name for path in get(config).parent.iterdir()]
        else:
            names = [sibling.rfilename for sibling in _info_at(ref, commit).siblings or []]
        groups = {group: {name: get(name) for name in files} for group, files in choose(sorted(names), get).items()}
    if lacking := _lacking_weights(ref, groups):
        if from_cache:
            raise UserError(f"'{ref.repo}': the Hub's cache here lacks {lacking}. Run once without HF_HUB_OFFLINE.")
        raise UserError(f"'{ref.repo}' lacks {lacking}, as safetensors or .bin files. Name a repo that has them.")
    if not from_cache or _has_tokenizer(names):  # or a later run with the network would not look for the rest
        write_json(_listing(ref, commit), {g: {n: str(p) for n, p in files.items()} for g, files in groups.items()})
    return groups


def below(base: str, recorded: dict[str, str] | None = None) -> str | None:
    """Return the model that a `base:` adapts, if it is an adapter. For a Hub name that is known once it is pinned."""
    if ref := hub_model(base):
        return (lockfile.read("adapters") if recorded is None else recorded).get(ref.pin) or None
    folder = Path(base).expanduser()
    is_adapter = (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file()
    return _adapted(folder / ADAPTER_CONFIG) if is_adapter else None


def known_as_adapter(ref: HubRef) -> bool | None:
    """Return whether a Hub model is an adapter, without the network. None if this machine has never fetched it."""
    if ref.pin in lockfile.read("hub"):
        return bool(lockfile.read("adapters").get(ref.pin))
    from huggingface_hub import try_to_load_from_cache

    for file, is_adapter in (("config.json", False), (ADAPTER_CONFIG, True)):
        if isinstance(try_to_load_from_cache(ref.repo, file, revision=ref.revision), str):
            return is_adapter
    return None


def _adapted(file: Path) -> str:
    try:
        adapter = read_json(file)
        name, revision = adapter["base_model_name_or_path"], adapter.get("revision")
    except (ValueError, KeyError, TypeError):
        name = revision = None
    if not name or adapter.get("peft_type") != "LORA":
        raise UserError(f"{file}: not a LoRA adapter that names its base. Give one that PEFT saved, or a whole model.")
    return f"{name}@{revision}" if revision and hub_model(name) else name


def base_folder(base: str, weights: bool = True) -> Path:
    """Return where a `base:` lies, or the model below it if it is an adapter.

    Without `weights`, only what the tokenizer and the memory estimate read is fetched.
    """
    folder, under = _folder(base, weights), below(base)
    return _folder(under, weights) if under else folder


def adapter_folder(base: str, weights: bool = True) -> Path | None:
    """Return where a `base:` lies, if it is an adapter."""
    folder = _folder(base, weights)
    return folder if below(base) else None


def tokenizer_folder(base: str) -> Path:
    """Return where the tokenizer of a `base:` lies. An adapter that was saved without one takes its base's."""
    adapter = adapter_folder(base, weights=False)
    return adapter if adapter and (adapter / "tokenizer_config.json").is_file() else base_folder(base, weights=False)


def _folder(name: str, weights: bool) -> Path:
    ref = hub_model(name)
    return model_folder(ref, weights) if ref else Path(name).expanduser()


def model_folder(ref: HubRef, weights: bool = True) -> Path:
    """Download a Hub model unless it is here, and return its folder."""

    def choose(names: list[str], _: Get) -> dict[str, list[str]]:
        top = [name for name in names if "/" not in name]
        if not {"config.json", ADAPTER_CONFIG} & set(top):
            raise UserError(f"'{ref.repo}' has no config.json, so it is not a whole model. Name one that has.")
        safe = [name for name in top if name.endswith(".safetensors") and not name.startswith("consolidated")]
        pickled = [name for name in top if name.startswith(("pytorch_model", "adapter")) and name.endswith(".bin")]
        return {
            "model": [name for name in top if name.endswith(MODEL_ENDINGS)] + ((safe or pickled) if weights else [])
        }

    found = downloaded(ref, commit_of(ref))
    wanted = ref if weights else HubRef(ref.kind, ref.repo, ref.revision, part="no weights")
    return next(iter((found or download(wanted, choose))["model"].values())).parent
