"""What every section of the config has in common."""

import re
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from snaketune.config import foreign
from snaketune.config.document import Problem
from snaketune.config.foreign.rules import Table
from snaketune.config.spelling import plain
from snaketune.errors import nearest


def reject(problems: list[Problem]) -> None:
    """Raise, from inside a validator, one error for each problem, each under its own key."""
    if problems:
        details = [
            InitErrorDetails(type=PydanticCustomError("setting", "{text}", {"text": text}), loc=key, input=None)
            for key, text in problems
        ]
        raise ValidationError.from_exception_data("config", details)


def problems_of(error: ValidationError) -> list[Problem]:
    """Word pydantic's errors as problems, each with its key."""
    problems = []
    for item in error.errors():
        message, given = item["msg"].removeprefix("Value error, "), item["input"]
        if item["type"] == "missing":
            message = "is required. Add it."
        elif item["type"] == "literal_error":
            message = f"'{given}' is not a choice. " + nearest(str(given), re.findall("'(.+?)'", item["msg"]))
        elif item["type"] in ("model_type", "dict_type"):
            message = f"should be settings written as `key: value`, not {given!r:.60}."
        elif item["type"] == "string_type" and isinstance(given, bool | None):
            message = "should be text. If this word is the text, put quotes round it."
        elif item["type"] not in ("setting", "value_error"):
            message = f"{message.removeprefix('Input ')}, not {given!r:.60}."
        problems.append((tuple(part for part in item["loc"] if part != "[key]"), message))
    return problems


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise ValueError("a name becomes a folder: use up to 100 letters, digits, '-', '_' and '.'.")
    return name


def not_a_switch(value: Any) -> Any:
    """Refuse true and false, which pydantic would take for numbers."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}.")
    return value


def as_name(text: str) -> str:
    """Make of any text a name that a dataset or a model may have. It may come out empty."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-_.")[:90]


def listed(value: Any) -> Any:
    """Wrap a single value in a list."""
    return value if isinstance(value, list | tuple) else [value]


Name = Annotated[str, AfterValidator(_check_name)]
Names = Annotated[list[str], BeforeValidator(listed)]
Free = Annotated[Any, BeforeValidator(plain)]
"""Of no declared type."""
Count = Annotated[int, BeforeValidator(not_a_switch), Field(ge=0)]
Positive = Annotated[int, BeforeValidator(not_a_switch), Field(gt=0)]
Number = Annotated[float, BeforeValidator(not_a_switch), Field(allow_inf_nan=False)]


class Section(BaseModel):
    """A frozen group of settings, which refuses keys that it does not know."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, use_attribute_docstrings=True)
    foreign_keys: ClassVar[tuple[Table, ...]] = ()
    """The keys of other tools that users write here, for the hint."""

    @model_validator(mode="wrap")
    @classmethod
    def _known_keys_only(cls, values: Any, handler: Any) -> Any:
        """An unknown key is an error that names the nearest known one. A key with no value is left at its default."""
        if not isinstance(values, dict):
            return handler(values)
        known = cls.model_fields
        advice = " Settings for your own rules go under `user:`." if "user" in known else ""
        problems: list[Problem] = [
            ((key,), f"unknown key. {foreign.hint(key, known, cls.foreign_keys)}{advice}")
            for key in values
            if key not in known
        ]
        try:
            section = handler({key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            # A required key that is misspelt is one mistake, not two.
            hints = " ".join(text for _, text in problems)
            problems += [(key, text) for key, text in problems_of(error) if not key or f"'{key[0]}'?" not in hints]
        reject(problems)
        return section

    def changed(self, *names: str) -> dict[str, Any]:
        """Return those of the named settings that differ from their defaults."""
        return self.model_dump(mode="json", include=set(names), exclude_defaults=True)
