"""The tables of docs/config.md, made from the schema. `make settings` writes them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic.fields import FieldInfo

from snaketune.config.playing import Playing
from snaketune.config.resources import GpuResources, Resources
from snaketune.config.schema import Config
from snaketune.config.section import Section
from snaketune.config.spelling import spell

PAGE = Path("docs/config.md")
MARK = "<!-- The rest is generated from the schema: make settings -->\n"


def tables() -> str:
    sections = {name: _section_in(field.annotation) for name, field in Config.model_fields.items()}
    parts = [
        "\n".join([f"## {name}\n", "| Key | Default | Meaning |", "|---|---|---|", *_rows(section)])
        for name, section in (sections | {"resources": GpuResources}).items()
        if section
    ]
    return "\n" + "\n\n".join(parts) + "\n"


def write() -> None:
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables())


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in sorted(section.model_fields.items(), key=lambda item: item[0] in Playing.model_fields):
        choices = [each for kind in (field.annotation, *get_args(field.annotation)) for each in get_args(kind)]
        extra: Any = field.json_schema_extra or {}
        choices += extra.get("enum", [])
        words = ", ".join(f"`{choice}`" for choice in choices if isinstance(choice, str))
        meaning = f"{field.description}{f' Choices: {words}.' if words else ''}"
        yield f"| `{prefix}{name}` | {_default(field)} | {meaning} |"
        if (inner := _section_in(field.annotation)) and not issubclass(inner, Resources):
            yield from _rows(inner, f"{prefix}{name}.")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default in (None, [], {}) or isinstance(field.default, Section) else f"`{spell(field.default)}`"
