"""What would fail only after hours of training is tried before any starts."""

import importlib.util
import re
from collections.abc import Iterable

from snaketune.config import Config
from snaketune.config.references import NEEDS_ADAPTER, user_function
from snaketune.config.section import listed
from snaketune.errors import UserError, nearest
from snaketune.stages import pins
from snaketune.stages.graph import Stage

DEFINED = r"(?m)^(?:async )?def (\w+)"
TRACKERS = ("trackio", "wandb", "tensorboard", "mlflow", "dvclive", "comet_ml", "clearml", "swanlab")


def extra_packages(config: Config, stages: Iterable[Stage]) -> dict[str, str]:
    """Optional packages that these stages import, each with the key that asks for it."""
    found: dict[str, str] = {}
    for stage in stages:
        if stage.kind == "models":
            train, at = config.models[stage.name].train, f"models.{stage.name}.train"
            found |= {name: f"{at}.report_to" for name in listed(train.get("report_to")) if name in TRACKERS}
            found |= {"vllm": f"{at}.use_vllm"} if train.get("use_vllm") else {}
        elif stage.kind in ("baselines", "evals") and config.evals[stage.evaluation].benchmarks:
            found["lm_eval"] = f"evals.{stage.evaluation}.benchmarks"
    return found


def require_adapter(config: Config, name: str) -> None:
    """Whether a Hub base is an adapter, which could be continued in 4 bits, cannot be told from the config."""
    bare = config.quantized(name) and not config.adapter_owner(name)
    if bare and not pins.adapter_folder(config.base_of(name), weights=False):
        raise UserError(f"models.{name}.quantize: {NEEDS_ADAPTER}")


def require(config: Config, stages: list[Stage], write_access: bool = True) -> None:
    """Trying `write_access` creates the repos that are to be pushed to."""
    for package, key in extra_packages(config, stages).items():
        if importlib.util.find_spec(package) is None:
            raise UserError(f"{key}: needs {package}, which is not installed. Run `pip install {package}`.")
    for stage in (stage for stage in stages if stage.kind == "models"):
        require_adapter(config, stage.name)
    code = [reward.name for stage in stages if stage.kind == "models" for reward in config.models[stage.name].rewards]
    code += [metric for stage in stages if stage.kind == "evals" for metric in config.evals[stage.evaluation].metrics]
    for file, function in filter(None, map(user_function, dict.fromkeys(code))):
        if not re.search(rf"\b{function}\b|import \*", text := file.read_text(errors="replace")):
            raise UserError(f"{file}: has no function '{function}'. {nearest(function, re.findall(DEFINED, text))}")
    pushes = [stage.name for stage in stages if stage.kind == "pushes"]
    if write_access and pushes and any(stage.kind == "models" for stage in stages):
        from snaketune.release import hub

        for name in pushes:
            hub.require_access(config, name)
