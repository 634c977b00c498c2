"""One model as a work function sees it: its own settings, those of the models that it starts from, and their paths."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snaketune.config import Config
from snaketune.config.judges import Judge
from snaketune.config.models import Model
from snaketune.hub import pins
from snaketune.system.files import RESULTS

if TYPE_CHECKING:
    from snaketune.tokens.image_processor import ProcessorFiles

MERGED_START = "base"
"""Inside a model's folder: its parent with the adapter merged in, where a new adapter was trained on top of that."""


@dataclass(frozen=True)
class ResolvedModel:
    """A model of the config, with all that a stage may know of it."""

    name: str
    spec: Model
    parent: "ResolvedModel | None"
    judges: "dict[str, ResolvedModel]"
    """The reward models and judges among its rewards."""
    base: str
    seed: int
    quantized: bool
    trusts_code: bool
    owner_name: str | None
    tokens: Path
    folder: Path
    datasets: dict[str, Path]
    teacher: "ResolvedModel | None" = None
    rubric: Judge | None = None
    """Set where the model is asked as a judge."""
    drawn: list[int] | None = None
    """Set where it trains without validation rows that were drawn from its training rows: their inputs."""
    calibration: Path | None = None
    """Set where its replies are held to an `output`: the folder that says how."""
    output_sources: tuple[Path, ...] = ()
    """The datasets that give it that `output`."""
    chosen: dict[str, Any] = field(default_factory=dict)
    """While it trains: the settings of `spec` that the config left open."""
    trials: list[dict[str, Any]] = field(default_factory=list)
    """While it trains with `learning_rate: auto`: those that are over."""
    is_trial: bool = False

    @classmethod
    def from_config(cls, config: Config, name: str) -> "ResolvedModel":
        spec, sources = config.models[name], output_sources(config, name)
        return cls(
            name,
            spec,
            cls.from_config(config, spec.parent) if spec.parent else None,
            cls.graders(config, spec.scorers),
            config.base_of(name),
            config.seed_of(name),
            config.quantized(name),
            config.trusts_code(name),
            config.adapter_owner(name),
            RESULTS / config.tokens_of(name),
            RESULTS / "models" / name,
            {data: RESULTS / "datasets" / data for data in spec.datasets},
            cls.from_config(config, spec.teacher) if spec.teacher else None,
            calibration=RESULTS / "calibrations" / name if sources else None,
            output_sources=tuple(RESULTS / "datasets" / data for data in sources),
        )

    @classmethod
    def graders(cls, config: Config, scorers: list[str]) -> "dict[str, ResolvedModel]":
        """Resolve the reward models and judges among these metrics or rewards."""
        behind = config.graders(scorers).items()
        return {name: replace(cls.from_config(config, model), rubric=config.judges.get(name)) for name, model in behind}

    @property
    def ancestors(self) -> "list[ResolvedModel]":
        """The model, its parent, and so on up to the one with a base."""
        return [self, *(self.parent.ancestors if self.parent else ())]

    @property
    def owner(self) -> "ResolvedModel | None":
        """The model that created the adapter which this one trains."""
        return next((each for each in self.ancestors if each.name == self.owner_name), None)

    @property
    def local_judges(self) -> "list[ResolvedModel]":
        """The judges that are loaded beside it."""
        return [judge for judge in self.judges.values() if not judge.spec.endpoint]

    @property
    def is_reward_model(self) -> bool:
        return self.spec.method_spec.has_score_head

    @property
    def max_image_tokens(self) -> int | None:
        return next(filter(None, (each.spec.images.max_tokens for each in self.ancestors)), None)

    @property
    def reads_images(self) -> bool:
        """Whether it or an ancestor has been trained on images."""
        return any((each.tokens / "train.images").exists() for each in self.ancestors)

    def processor_files(self) -> "ProcessorFiles":
        """Locate the processor that its rows go through: its base's, held to its `images.max_tokens`."""
        from snaketune.tokens.image_processor import ProcessorFiles

        folders = pins.base_folder(self.base, weights=False), pins.adapter_folder(self.base, weights=False)
        return ProcessorFiles(*folders, self.max_image_tokens, self.trusts_code)

    def below_adapter(self, recorded: dict[str, str] | None = None) -> str | None:
        """Name the weights that its adapter lies on, as a user would. None for full fine-tuning."""
        owner, adapted = self.owner, pins.below(self.base, recorded)
        if owner is None:
            return adapted
        if adapted or (owner.parent and owner.parent.owner):
            return (owner.folder / MERGED_START).as_posix()
        return owner.parent.folder.as_posix() if owner.parent else self.base


def output_sources(config: Config, name: str) -> list[str]:
    """Name the datasets whose labels or schemas a model's replies keep to. None, unless its own have one kind.

    Those that it replays, and its ancestors', count too, so that a top-up can still give what it does not repeat.
    """

    def kind(data: str) -> tuple[bool, bool] | None:
        return (bool(output.labels), output.several) if (output := config.output_of(data)) else None

    kinds = set(map(kind, config.models[name].data))
    if len(kinds) != 1 or None in kinds or config.is_reward_model(name):
        return []
    every = (data for each in config.ancestry(name) for data in config.models[each].datasets)
    return [data for data in dict.fromkeys(every) if kind(data) in kinds]
