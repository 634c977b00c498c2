"""Training: a GPU job with the model's own resources."""

from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from snaketune.build.graph import Calls, Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.build.migrations import trl_defaults
from snaketune.config import Config, inputs, training
from snaketune.config.document import Document, Key
from snaketune.config.evals import Eval
from snaketune.config.hub import ADAPTER_CONFIG, hub_model
from snaketune.config.models import default_group_size
from snaketune.config.references import NEEDS_ADAPTER
from snaketune.config.schema import PAIR_METRICS
from snaketune.config.section import listed
from snaketune.data import rows
from snaketune.data.images.summary import has_images
from snaketune.data.splits import drawn_validation
from snaketune.errors import UserError
from snaketune.evaluation import row_selection
from snaketune.hub import pins
from snaketune.kinds import fetch, grader_versions, key_parts, used_models, validation_rows
from snaketune.models.resolved import ResolvedModel, output_sources
from snaketune.system import hashes
from snaketune.system.files import write_json
from snaketune.system.user_code import user_function
from snaketune.terminal import count, say

KEYED = (
    *("method", "lora", "quantize", "qat", "train_only", "loraplus_lr_ratio", "images"),
    *("shuffle", "share_prefixes", "stochastic_rounding", "reward_sum", "max_turns"),
)
TRACKERS = ("trackio", "wandb", "tensorboard", "mlflow", "dvclive", "comet_ml", "clearml", "swanlab")


class Models(Kind):
    verb, target, costly, listed = "train", "models", True, True
    version, improves = trl_defaults.CHOSEN_SINCE, False
    imports = ("snaketune.training.run",)

    def add(self, graph: Graph) -> None:
        for name in sorted(graph.config.models, key=lambda name: len(graph.config.ancestry(name))):
            if graph.config.models[name].data:
                graph.need(f"models/{name}")

    def add_needed(self, graph: Graph, name: str) -> None:
        config, model = graph.config, graph.config.models[name]
        earlier = used_models.to_load(graph, *config.graders(model.scorers).values())
        earlier += used_models.to_load(graph, *filter(None, [model.parent, model.teacher]), replies=False)
        earlier += [graph.need(f"datasets/{data}") for data in _decodes_by(config, name)]
        earlier += map(graph.need, validation_rows.hold_out(config, name).needs)
        needs = [graph.need(config.tokens_of(name)), *earlier, *fetch.of_base(graph, name)]
        graph.add("models", name, needs, model.resources)

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        model = ResolvedModel.from_config(keys.config, stage.name)
        spec, made = model.spec, keys.config.tokens_of(stage.name)
        found.settings = _settings(model)
        keys.made(found, "the training tokens", made, "train.*")
        keys.made(found, "the tokenizer or template", made, "tokenizer/*")
        side = "validation" if keys.has(made, "validation.*") else "test"
        if spec.is_steered:
            keys.made(found, f"the {side} tokens", made, f"{side}.*")
        if stopping := spec.early_stopping:
            at: Key = ("models", stage.name, "early_stopping")
            found.settings["early_stopping"] = stopping.model_dump(exclude_defaults=True, exclude={"timeout"})
            found.settings["early_stopping"] |= {"every": spec.checks_every}
            key_parts.scorer(keys, found, (*at, "metric"), stopping.metric)
            keys.options(found, (*at, "options"), stopping.options, built_in=not user_function(stopping.metric))
            for number, name in enumerate(spec.data if stopping.metric != "loss" else (), 1):
                keys.made(found, f"the {side} rows of dataset {number}", f"datasets/{name}", f"{side}.jsonl")
                key_parts.behind_rows(keys, found, name)
        for number, name in enumerate(_decodes_by(keys.config, stage.name), 1):
            keys.made(found, f"the output of dataset {number}", f"datasets/{name}", "output.json")
        key_parts.start(keys, found, stage.name)
        if spec.teacher:
            key_parts.asked(keys, found, "the teacher", spec.teacher, replies=False)
        earlier = dict(found.earlier)
        if rewards := key_parts.rewards(keys, found, ("models", stage.name, "rewards"), spec.rewards):
            found.settings["rewards"] = rewards
        for name in spec.datasets if spec.rewards else ():
            key_parts.behind_rows(keys, found, name)
        found.graders = grader_versions.of_rewards(keys.config, spec.scorers, spec.datasets)
        if model.judges:  # a reward model counts by its weights, and the order of rewards does not count
            uses = ([found.earlier.get(f"the reward model {name}", name), use] for name, use in rewards.items())
            settings = {"rewards": sorted(uses, key=hashes.of_value)}
            parts = (f"{key_parts.JUDGE} {name}" for name in model.judges)
            judges = {part: found.earlier[part] for part in parts if part in found.earlier}
            found.content = [found.settings | settings, found.inputs, earlier, judges]
        if (below := model.below_adapter(keys.adapters)) and not hub_model(below):
            found.labels = {ADAPTER_CONFIG: {"base_model_name_or_path": below}}

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        model = ResolvedModel.from_config(config, stage.name)
        evals = {name: config.evals[name] for name in config.evals_of(stage.name)}
        tested = {name: spec for name, spec in evals.items() if spec.data in model.spec.data}
        return partial(_train, model, tested, validation_rows.hold_out(config, stage.name))

    def notices(self, config: Config, document: Document) -> list[str]:
        """Warn of `quantize` without `lora`. That needs a base that is an adapter, which a Hub name does not tell."""
        found = []
        for name, model in config.models.items():
            if model.quantize and not config.adapter_owner(name) and (ref := hub_model(config.base_of(name))):
                if (is_adapter := pins.known_as_adapter(ref)) is False:
                    raise UserError(document.describe((("models", name, "quantize"), NEEDS_ADAPTER)))
                if is_adapter is None:
                    found.append(
                        f"models.{name}.quantize: 4-bit weights cannot be trained themselves, so this stops once "
                        f"'{ref.repo}' is fetched, unless that is an adapter. Add `lora:`, or run `snaketune check`."
                    )
        return found

    def packages(self, config: Config, stage: Stage) -> dict[str, str]:
        train, at = config.models[stage.name].train, f"models.{stage.name}.train"
        found = {name: f"{at}.report_to" for name in listed(train.get("report_to")) if name in TRACKERS}
        if package := training.optimizer_package(train):
            found[package] = f"{at}.optim"
        return found | ({"vllm": f"{at}.use_vllm"} if train.get("use_vllm") else {})

    def preflight(self, config: Config, stage: Stage, may_write: bool) -> None:
        _require_adapter(model := ResolvedModel.from_config(config, stage.name))
        _require_same_alpha(model)
        if model.teacher:
            from snaketune.training import teachers

            teachers.require_same_vocabulary(model, model.teacher)
        inputs.require_functions(config.models[stage.name].scorers)
        used_models.require_keys(config, config.graders(config.models[stage.name].scorers).values())

    def calls(self, config: Config, stage: Stage, built: Container[str]) -> Iterator[Calls]:
        model = ResolvedModel.from_config(config, stage.name)
        judges, hold_out = (
            used_models.remote_judges(config, model.spec.scorers),
            validation_rows.hold_out(config, stage.name),
        )
        if not all(need in built for need in (config.tokens_of(stage.name), *hold_out.needs)):
            yield from (Calls(judge, possible=None) for judge in judges.values())
        elif judges:
            with hold_out.applied(model, hold_out.inputs()) as (model, _):
                yield from [Calls(judge, possible=_judged(model, name)) for name, judge in judges.items()]

    def losses(self, stage: Stage) -> list[str]:
        return [f"{stage.result}/loss.csv"]


KIND = Models()


def _settings(model: ResolvedModel) -> dict[str, Any]:
    """Collect the settings that decide what a model learns. One that is absent has TRL's or PEFT's default."""
    spec = model.spec
    left_open = {name: training.CHOSEN for name in ("learning_rate", "warmup_steps") if name not in spec.train}
    found = spec.changed(*KEYED) | {"train": training.learning_settings(spec.train, spec.method) | left_open}
    if spec.lora is not None:
        found["lora"] = training.adapter_settings(found["lora"])
        if model.owner_name == model.name and "lora_alpha" not in spec.lora:
            found["lora"]["lora_alpha"] = training.CHOSEN
    found |= {"rows_per_step": training.CHOSEN if spec.leaves_batch_open else spec.rows_per_step, "seed": model.seed}
    if spec.group_size not in (None, default_group_size(spec.rows_per_step)):
        found["group_size"] = spec.group_size
    return found


def _decodes_by(config: Config, name: str) -> list[str]:
    """Name the datasets whose `output` holds the replies that a model writes while it trains."""
    writes = any(scorer not in PAIR_METRICS for scorer in config.models[name].scorers)
    return output_sources(config, name) if writes else []


def _require_adapter(model: ResolvedModel) -> None:
    """Refuse `quantize` without `lora` unless the base is an adapter, which the config does not tell."""
    if model.quantized and not model.owner and not pins.adapter_folder(model.base, weights=False):
        raise UserError(f"models.{model.name}.quantize: {NEEDS_ADAPTER}")


def _require_same_alpha(model: ResolvedModel) -> None:
    """Refuse PEFT's default alpha on a model that goes on with an adapter for which another is to be chosen."""
    owner, alpha = model.owner, (model.spec.lora or {}).get("lora_alpha")
    if alpha and owner and "lora_alpha" not in (owner.spec.lora or {}) and not (owner.folder / ADAPTER_CONFIG).exists():
        raise UserError(
            f"models.{model.name}.lora.lora_alpha: it goes on with the adapter of '{owner.name}', whose value is "
            "chosen. Remove it, or write it on both."
        )


def _judged(model: ResolvedModel, judge: str) -> int:
    """Return the most replies that training can show to one of its judges."""
    from snaketune.tokens.order import Schedule
    from snaketune.tokens.store import TokenRows, held_out
    from snaketune.training import defaults
    from snaketune.training.settings import steps_between_checks

    model = defaults.with_chosen(model, defaults.choose(model))
    spec, side = model.spec, held_out(model.tokens).split
    schedule = Schedule(TokenRows(model.tokens, "train"), spec, model.seed)
    total = schedule.steps * spec.batch * any(reward.name == judge for reward in spec.rewards)
    if spec.early_stopping and spec.early_stopping.metric == judge:
        asked = row_selection.for_stopping(model, side)[1]
        total += len(asked) * -(-schedule.steps // steps_between_checks(spec, schedule))
    return total


def _require_playable(model: ResolvedModel) -> None:
    if model.spec.setting("use_vllm") and any(map(has_images, model.datasets.values())):
        raise UserError(
            f"models.{model.name}.train.use_vllm: only the built-in generator samples on images. Remove it."
        )
    with_turns = [name for name, folder in model.datasets.items() if rows.holds_turns(folder, "train")]
    if not with_turns:
        rows.refuse_playing(f"models.{model.name}", model.spec.playing)
    elif model.spec.setting("use_vllm"):
        raise UserError(
            f"models.{model.name}.train.use_vllm: the episodes of '{with_turns[0]}' have turns, which snaketune's own "
            "generator plays. Remove it."
        )


def _train(model: ResolvedModel, tested: dict[str, Eval], hold_out: validation_rows.HoldOut, out: Path) -> None:
    from snaketune.training import launch, rate_trials

    for name, spec in tested.items():
        row_selection.for_eval(name, spec, model.datasets[str(spec.data)], hold_out.seed)
    _require_adapter(model)
    _require_playable(model)
    # A run goes on with the rows that it began with, whatever the config has come to choose by since.
    begun = rate_trials.begun(out.parent)
    inputs = set(begun.get("drawn") or ()) if begun else hold_out.inputs()
    with hold_out.applied(model, inputs, out.parent / "drawn") as (model, lost):
        if lost:
            say(f"holding out {count(lost, 'training row')} to choose or calibrate by, for want of validation rows")
        launch.train(model, out)
    if inputs or hold_out.choices:
        write_json(out / drawn_validation.RECORD, {"rows": lost, "inputs": sorted(inputs)})
