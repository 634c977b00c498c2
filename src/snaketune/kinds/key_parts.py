"""What several kinds put into their keys: the files behind rows, a model's start, asked models, and scorers."""

from pathlib import Path
from typing import Any

from snaketune.build.keys import Identity, Keys
from snaketune.config import Config, inputs
from snaketune.config.document import Key
from snaketune.config.hub import hub_model
from snaketune.config.rewards import Reward
from snaketune.hub import pins
from snaketune.inference.endpoint import server_identity
from snaketune.models.resolved import output_sources
from snaketune.system import hashes
from snaketune.system.user_code import user_function

JUDGE = "the model of the judge"


def behind_rows(keys: Keys, found: Identity, name: str) -> None:
    """Add the files that a dataset's rows name, and a metric or reward then opens: a database, or an environment."""
    dataset = keys.config.datasets[name := keys.config.origin(name)]
    keys.code(found, ("datasets", name, "environment"), dataset.environment)
    for function in dataset.functions:
        keys.code(found, ("datasets", name, "tools"), function)
    keys.options(found, ("datasets", name, "options"), dataset.options)


def template(keys: Keys, found: Identity, name: str) -> None:
    """Add a model's template file, if it has one."""
    if file := keys.config.models[name].template_file:
        found.inputs |= keys.files(found, ("models", name, "template"), file)


def image_size(config: Config, name: str) -> dict[str, Any]:
    """Return the setting that decides the tokens of a model's images: its own, or its nearest ancestor's."""
    sizes = (config.models[each].images.changed("max_tokens") for each in config.ancestry(name))
    return {"images": size} if (size := next(filter(None, sizes), None)) else {}


def base(keys: Keys, found: Identity, name: str, weights: bool) -> None:
    """Add the commit or the files of a model's base; without `weights`, only those that its tokenizer reads."""
    named, at = keys.config.base_of(name), ("models", keys.config.ancestry(name)[-1], "base")
    for whose, given in (("the base's", named), ("the adapter's base's", pins.below(named, keys.adapters))):
        if given and (ref := hub_model(given)):
            keys.pin(found, ref)
        elif given:
            files = keys.files(found, at, given, inputs.model_files, weights)
            found.inputs |= {f"{whose} {Path(path).name}": digest for path, digest in files.items()}


def start(keys: Keys, found: Identity, name: str) -> None:
    """Add the weights that a model starts from."""
    if parent := keys.config.models[name].parent:
        keys.weights(found, "the parent", parent)
    else:
        base(keys, found, name, weights=True)


def decision(keys: Keys, found: Identity, part: str, name: str) -> None:
    """Add what a trained model's replies are held to, if anything, to the `part` that stands for the model."""
    if output_sources(keys.config, name):
        keys.made(own := Identity(unknown=found.unknown), part, f"calibrations/{name}")
        if part in own.earlier:
            found.earlier[part] = hashes.of_value([found.earlier.get(part), own.earlier[part]])


def asked(keys: Keys, found: Identity, part: str, name: str, replies: bool = True) -> None:
    """Add a model that the stage only reads, whether it is trained here or not."""
    if (spec := keys.config.models[name]).data:
        keys.weights(found, part, name)
        if replies:
            decision(keys, found, part, name)
        return
    if spec.endpoint:
        found.endpoints[part] = server_identity.identity(spec.endpoint) | spec.endpoint.changed("finish_reasons")
        found.earlier[part] = hashes.of_value(found.endpoints[part])
        return
    own = Identity(unknown=found.unknown, paths=found.paths, missing=found.missing)
    template(keys, own, name)
    base(keys, own, name, weights=True)
    found.earlier[part] = hashes.of_value([own.inputs, spec.changed("template", "template_options", "images")])


def scorer(keys: Keys, found: Identity, at: Key, name: str) -> None:
    """Add what stands behind a metric or reward: the user's code, a reward model, or a judge."""
    keys.code(found, at, name)
    if keys.config.is_reward_model(name):
        keys.weights(found, f"the reward model {name}", name)
    elif judge := keys.config.judges.get(name):
        found.settings.setdefault("judges", {})[name] = judge.model_dump(
            mode="json", exclude={"model"} if at[0] == "evals" else {"model", "labels"}, exclude_defaults=True
        )
        asked(keys, found, f"{JUDGE} {name}", judge.model)


def rewards(keys: Keys, found: Identity, at: Key, given: list[Reward]) -> dict[str, dict[str, Any]]:
    """Add what stands behind each of these rewards, and return their settings by name."""
    for index, reward in enumerate(given):
        scorer(keys, found, (*at, index, "name"), reward.name)
        keys.options(found, (*at, index, "options"), reward.options, built_in=not user_function(reward.name))
    return {reward.name: {"weight": reward.weight} | reward.changed("options") for reward in given}
