"""What the config and the tokens stage must know of a training method, and how one is found by its name.

Each method is a file in `training/methods/`, whose `METHOD` extends `MethodSpec` by way of `training.method.Method`.
"""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar

from snaketune.config.document import Problem

PACKAGE = "snaketune.training.methods"
DEFAULT_METHOD = "sft"


class MethodSpec:
    """A method's declarations. They are read from its class, with no model loaded."""

    settings_class: ClassVar[str]
    """The dotted name of TRL's class whose fields are the keys of `train:`."""
    refused: ClassVar[dict[str, str]] = {}
    """Patterns of the fields that the method does not read, beside `refusals.FOR_ALL`, each with the reason."""
    already_so: ClassVar[dict[str, Any]] = {}
    """Values of refused fields that ask for what the method does anyway."""
    own_fields: ClassVar[dict[str, dict[str, Any]]] = {}
    """Keys of `train:` that TRL's class lacks, described as in `library_table`."""
    defaults: ClassVar[dict[str, Any]] = {}
    """Where they are not TRL's."""
    choices: ClassVar[dict[str, str]] = {}
    """The words that a field takes, where TRL types it as text and would find a wrong one only at the first step."""

    rate_factor: ClassVar[float] = 1.0
    """The learning rate that is chosen for it, as a multiple of SFT's."""

    shapes: ClassVar[tuple[str, ...]]
    """The shapes of row that it takes, the usual one first."""
    usual_for: ClassVar[tuple[str, ...]] = ()
    """The shapes for which `snaketune init --from` chooses it. A subclass does not inherit this."""
    shape_fixes: ClassVar[dict[str, str]] = {}
    """What to tell a user who gives it another shape."""
    length_setting: ClassVar[str] = "max_length"
    """The key of `train:` that bounds a stored row's tokens."""

    takes_train_on: ClassVar[bool] = False
    takes_images: ClassVar[bool] = True
    has_teacher: ClassVar[bool] = False
    has_reference: ClassVar[bool] = False
    """Its loss can compare the model with the one that training started from."""
    has_rewards: ClassVar[bool] = False
    """It trains on replies that it samples and scores, so a stored row is a prompt."""
    has_score_head: ClassVar[bool] = False
    """It trains a reward model."""

    @classmethod
    def check_settings(cls, train: dict[str, Any]) -> Iterator[Problem]:
        """Find keys of `train:` that do not go together. `train` lacks those at their defaults."""
        yield from ()

    @classmethod
    def check_model(cls, spec: Any) -> Iterator[Problem]:
        """Find what does not suit the method in a whole entry of `models:`."""
        yield from ()

    @classmethod
    def encode(cls, encoder: Any, rows: Any) -> Iterator[Any]:
        """Turn rows into sequences of tokens. `tokens/row_encoding.py` has the types and the usual ways."""
        raise NotImplementedError


@cache
def names() -> list[str]:
    return [found.name for found in pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__)]


@cache
def find(name: str) -> type[MethodSpec]:
    return importlib.import_module(f"{PACKAGE}.{name}").METHOD


def those_with(declaration: str) -> str:
    """Name the methods for which a declaration holds, for a message."""
    return " or ".join(f"`method: {name}`" for name in names() if getattr(find(name), declaration))
