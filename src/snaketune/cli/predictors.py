"""What `predict` can ask: a model of the config, a release, or a GGUF file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from snaketune.build import stamps
from snaketune.build.plan import Plan
from snaketune.config.endpoints import Endpoint
from snaketune.errors import UserError
from snaketune.evaluation import gates
from snaketune.inference.llama_cpp import programs, server
from snaketune.models.resolved import ResolvedModel
from snaketune.system import hashes
from snaketune.workspace import current, current_model

if TYPE_CHECKING:
    from snaketune.inference.client import ModelClient

KEY_VARIABLE = "SNAKETUNE_LLAMA_KEY"
PLAIN_SAMPLING = {"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
"""Turns off the defaults of llama.cpp and of the file, which evaluation does not have."""


@dataclass(frozen=True)
class Predictor:
    model: ResolvedModel | None
    """The model whose training decides the prompt. None for a GGUF file that no current release holds."""
    release: Path | None = None
    is_adapter: bool = False
    gguf: Path | None = None

    @contextmanager
    def opened(self, features: list[str]) -> Iterator["ModelClient"]:
        from snaketune.inference import client_for

        if self.gguf:
            with _llama_cpp(self.gguf) as client:
                yield client
            return
        assert self.model
        yield (
            _released(self.model, self.release, self.is_adapter, features)
            if self.release
            else client_for(self.model, features)
        )


def find(plan: Plan, name: str) -> Predictor:
    if name.endswith(".gguf"):
        return gguf_file(name, plan)
    if (stage := name.rstrip("/").removeprefix("results/")).startswith("releases/"):
        folder = current(plan, stage)
        if failed := plan.verdicts[stage].withheld:
            raise UserError(f"{stage} is withheld ({failed[0]}). To try its model, name that.")
        release = plan.config.releases[plan.stages[stage].name]
        found = Predictor(ResolvedModel.from_config(plan.config, gates.chosen(release)), folder, release.adapter)
    else:
        found = Predictor(
            ResolvedModel.from_config(plan.config, name) if plan.config.is_endpoint(name) else current_model(plan, name)
        )
    if found.model and found.model.is_reward_model:
        raise UserError(f"'{found.model.name}' is a reward model, which scores replies and writes none. Name another.")
    return found


def gguf_file(name: str, plan: Plan | None) -> Predictor:
    """Finds the file, and by its bytes the release that holds it, so that a copy is asked in the same way."""
    if not (file := Path(name).expanduser()).is_file():
        raise UserError(f"{name}: there is no such file. Check its name.")
    programs.program("llama-server")
    if plan is None:
        return Predictor(None, gguf=file)
    for release, spec in plan.config.releases.items():
        stamp = stamps.read(plan.stages[stage := f"releases/{release}"].result)
        if stamp and plan.verdicts[stage].current and hashes.of_file(file) in stamp["files"].values():
            return Predictor(ResolvedModel.from_config(plan.config, gates.chosen(spec)), gguf=file)
    return Predictor(None, gguf=file)


def _released(model: ResolvedModel, folder: Path, is_adapter: bool, features: list[str]) -> "ModelClient":
    """The weights that ship, behind the template that was evaluated."""
    from snaketune.inference import saved_model
    from snaketune.models import loading

    own = loading.trained_weights(model)
    shipped = replace(own, adapter=folder) if is_adapter else replace(own, folder=folder, adapter=None, quantized=False)
    return saved_model.cached_client(model, True, features, shipped)


@contextmanager
def _llama_cpp(file: Path) -> Iterator["ModelClient"]:
    from snaketune.inference.cache import ReplyCache
    from snaketune.inference.endpoint.client import EndpointClient

    with server.running(file, context=0) as llama:  # 0 is the model's own
        os.environ[KEY_VARIABLE] = llama.key
        os.environ["no_proxy"] = f"{server.HOST},{os.environ.get('no_proxy', os.environ.get('NO_PROXY', ''))}"
        settings = {"key_variable": KEY_VARIABLE, "concurrency": 1, "timeout": 3600, "options": PLAIN_SAMPLING}
        client = EndpointClient(
            file.stem, Endpoint.model_validate({"url": f"{llama.url}/v1", "model": file.stem} | settings)
        )
        client.cache = ReplyCache([hashes.of_file(file), programs.BUILD, PLAIN_SAMPLING])
        yield client
