"""Settles what a trained model's replies may be, and calibrates its labels. It is apart so that it retrains nothing."""

from functools import partial

from snaketune.build.graph import Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.config.document import Document
from snaketune.data.output.spec import FILE
from snaketune.errors import UserError
from snaketune.kinds import fetch, used_models
from snaketune.models.resolved import ResolvedModel, output_sources
from snaketune.system.files import RESULTS


class Calibrations(Kind):
    verb, target = "calibrate", "models"
    imports = ("snaketune.evaluation.calibration", "snaketune.inference.saved_model")

    def add(self, graph: Graph) -> None:
        for name in graph.config.models:
            if output_sources(graph.config, name):
                graph.need(f"calibrations/{name}")

    def add_needed(self, graph: Graph, name: str) -> None:
        config = graph.config
        datasets = [graph.need(f"datasets/{data}") for data in (*output_sources(config, name), *_origins(config, name))]
        resources = used_models.to_ask(config, [name], None)[0] if has_labels(config, name) else None
        graph.add(
            "calibrations", name, [graph.need(f"models/{name}"), *fetch.of_base(graph, name), *datasets], resources
        )

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        config, name = keys.config, stage.name
        for number, data in enumerate(output_sources(config, name), 1):
            keys.made(found, f"the output of dataset {number}", f"datasets/{data}", FILE)
        if has_labels(config, name):
            found.settings = config.models[name].changed("abstain_below") | {"seed": config.seed_of(name)}
            keys.weights(found, "the model", name)
            for number, data in enumerate(_origins(config, name), 1):
                keys.made(found, f"the validation rows of dataset {number}", f"datasets/{data}", "validation.jsonl")

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        from snaketune.evaluation import calibration

        origins = [RESULTS / "datasets" / data for data in _origins(config, stage.name)]
        return partial(calibration.calibrate, ResolvedModel.from_config(config, stage.name), origins)

    def notices(self, config: Config, document: Document) -> list[str]:
        found = []
        for name, model in config.models.items():
            at, holding = ("models", name), [data for data in model.data if config.output_of(data)]
            if model.abstain_below and not has_labels(config, name):
                fix = "only a model whose datasets all have `output: labels` can abstain. Add that, or remove this."
                raise UserError(document.describe(((*at, "abstain_below"), fix)))
            if holding and model.setting("use_vllm"):
                fix = f"snaketune's own generator holds replies to the `output` of '{holding[0]}'. Remove this."
                raise UserError(document.describe(((*at, "train", "use_vllm"), fix)))
            if holding and not output_sources(config, name) and not config.is_reward_model(name):
                found.append(
                    f"models.{name}: its datasets have different kinds of `output`, or some have none, so it writes "
                    "freely: in training, in evals and as it ships."
                )
        return found


KIND = Calibrations()


def has_labels(config: Config, name: str) -> bool:
    """Tell whether a model's replies are held to labels."""
    return any((output := config.output_of(data)) and output.labels for data in output_sources(config, name))


def _origins(config: Config, name: str) -> list[str]:
    return list(dict.fromkeys(map(config.origin, config.models[name].data)))
