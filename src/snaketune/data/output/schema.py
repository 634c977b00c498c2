"""A JSON schema that llguidance can hold replies to, and the one way in which its grammar lets a value be written."""

from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator, exceptions, validators
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from snaketune.config.section import listed
from snaketune.data.defaults import read_text
from snaketune.data.json_values import parse
from snaketune.data.output.key_order import KeyOrder
from snaketune.data.output.spec import SEPARATORS, dumps
from snaketune.errors import BadRow, UserError, first_line, nearest

HARMLESS = (
    *("$schema", "$id", "id", "$anchor", "$comment", "$defs", "definitions", "title", "description", "default"),
    *("examples", "example", "deprecated", "readOnly", "writeOnly", "discriminator"),
)
"""Keywords that allow and forbid nothing. So does any that begins with `x-`, but for llguidance's own."""
WRAPPER = {"schema", "name", "description", "strict"}
"""The keys of OpenAI's `json_schema`, and of a dataset's output.json."""


def load(at: str, given: str | dict[str, Any]) -> "ReplySchema":
    """Read the schema that the setting `at` gives, as a file or written out."""
    place = given if isinstance(given, str) else at
    try:
        contents = parse(read_text(at, given)) if isinstance(given, str) else given
    except BadRow as fault:
        raise UserError(f"{place}: {fault}. Mend the schema.") from None
    if not isinstance(contents, dict):
        raise UserError(f'{place}: is no JSON Schema. Write an object, as in {{"type": "object", "properties": ...}}.')
    is_wrapped = isinstance(contents.get("schema"), dict) and contents.keys() <= WRAPPER
    return ReplySchema(place, contents["schema"] if is_wrapped else contents)


class ReplySchema:
    def __init__(self, place: str, contents: dict[str, Any]) -> None:
        """Stop, naming `place`, unless the schema is valid and a grammar can enforce all of it."""
        self.contents = contents
        draft = validators.validator_for({"$schema": str(contents.get("$schema"))}, Draft202012Validator)
        try:
            draft.check_schema(contents)
        except exceptions.SchemaError as error:
            is_null = "type" in error.absolute_path and None in listed(error.instance)
            fix = 'Put quotes round the type "null"' if is_null else "Mend it"
            raise UserError(f"{place}: is no valid JSON Schema: {_in_words(error)}. {fix}.") from None
        known = {*draft.VALIDATORS, *HARMLESS, "then", "else"}
        for keyword in (keyword for schema in _subschemas(contents) for keyword in schema):
            if keyword not in known and (keyword == "x-guidance" or not keyword.startswith("x-")):
                hint = 'Add "null" to the `type`.' if keyword == "nullable" else nearest(keyword, known)
                raise UserError(
                    f"{place}: '{keyword}' is no keyword of JSON Schema, so it would have no effect. {hint}"
                )
        self.matcher = _compiled(place, contents)
        self.validator = draft(contents, registry=Registry())  # with a registry of its own, it fetches no `$ref`
        self.order = KeyOrder(self.validator)

    def write(self, value: Any) -> str:
        return dumps(self.order.arranged(value))

    def misfit(self, value: Any) -> BadRow | None:
        """Say how a value breaks the schema, or where the grammar would not let a model write it."""
        if error := exceptions.best_match(self.validator.iter_errors(value)):
            return BadRow("the reply breaks the schema", detail=_in_words(error))
        matcher, text = self.matcher.deep_copy(), self.write(value).encode(errors="replace")
        if (taken := matcher.try_consume_tokens(list(text))) == len(text) and matcher.is_accepting():
            return None
        near = text[max(0, taken - 40) : taken + 1].decode(errors="ignore")
        return BadRow("the schema's grammar does not allow the reply", detail=f"it stops at the end of `{near}`")


def _compiled(place: str, contents: dict[str, Any]) -> LLMatcher:
    """Return a matcher whose tokens are bytes."""
    items, keys = SEPARATORS
    options: Any = {"item_separator": items, "key_separator": keys, "whitespace_flexible": False}
    try:
        grammar = LLMatcher.grammar_from_json_schema(contents, overrides=options)
        problems = LLMatcher.validate_grammar_with_warnings(grammar)[1]
    except ValueError as error:
        problems = [str(error)]
    if problems:
        cause = first_line(ValueError(problems[0])).rstrip(".")
        raise UserError(
            f"{place}: llguidance cannot hold replies to all of this schema: {cause}. Remove or reword that."
        )
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0)


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield a valid schema, and all those within it."""
    if isinstance(schema, dict):
        yield schema
        schema = list(DRAFT202012.subresources_of(schema))
    for each in schema if isinstance(schema, list) else ():
        yield from _subschemas(each)


def _in_words(error: exceptions.ValidationError | exceptions.SchemaError) -> str:
    path = ".".join(map(str, error.absolute_path))
    return f"{path and f'{path}: '}{error.message[:200]}"
