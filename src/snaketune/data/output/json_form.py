"""Replies that are JSON."""

from collections.abc import Iterable
from typing import Any

from snaketune.config.output import AUTO, Output
from snaketune.data.json_values import parse
from snaketune.data.output.form import Reply, ReplyForm
from snaketune.data.output.inferred_schema import infer, mixed_fields
from snaketune.data.output.schema import ReplySchema, load
from snaketune.data.output.spec import OutputSpec
from snaketune.errors import BadRow, UserError
from snaketune.terminal import first_few


class JsonForm(ReplyForm):
    schema: ReplySchema

    def __init__(self, at: str, setting: Output) -> None:
        self.at, self.file, self.is_given = at, setting.file, setting.schema != AUTO
        if self.is_given:
            self.schema = load(f"{at}.schema", setting.schema)

    def read(self, text: str) -> Any:
        return parse(text, "the reply")

    def misfit(self, value: Any) -> BadRow | None:
        return self.schema.misfit(value)

    def write(self, value: Any) -> str:
        return self.schema.write(value)

    def settle(self, replies: Iterable[Reply]) -> OutputSpec:
        if not self.is_given:
            trained = ((place, self.read(text)) for split, place, text in replies if split == "train")
            try:
                self.schema = ReplySchema(self.at, infer(trained)).with_required_first(self.at)
            except ValueError as error:
                raise UserError(f"{self.at}: {error}. Give one, as in  output: {{schema: data/schema.json}}") from None
        return OutputSpec(schema=self.schema.contents)

    def findings(self) -> tuple[dict[str, Any], list[str]]:
        fields, required = list(self.schema.contents.get("properties", ())), self.schema.contents.get("required", ())
        origin = (self.file or "the config's schema") if self.is_given else "a schema read off the training rows"
        names = first_few([name if name in required else f"{name} (optional)" for name in fields], 12)
        lines = [f"output: JSON by {origin}{names and ', with '}{names}"]
        if not self.is_given and (mixed := list(mixed_fields(self.schema.contents))):
            cause = "are text in some training rows, and a number, true or false in others"
            lines.append(f"warning: these fields {cause}: {first_few(mixed)}. A model may then write either")
        return {"fields": fields}, lines
