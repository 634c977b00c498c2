"""A JSON schema that llguidance can hold replies to, and the one way in which its grammar lets a value be written."""

import copy
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from jsonschema import Draft202012Validator, exceptions, validators
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from snaketune.config.section import listed
from snaketune.data.defaults import read_text
from snaketune.data.json_values import parse
from snaketune.data.output.key_order import KeyOrder
from snaketune.data.output.spec import SEPARATORS, dumps
from snaketune.errors import BadRow, UserError, nearest

HARMLESS = (
    *("$schema", "$id", "id", "$anchor", "$comment", "$defs", "definitions", "title", "description", "default"),
    *("examples", "example", "deprecated", "readOnly", "writeOnly", "discriminator"),
)
"""Keywords that allow and forbid nothing. So does any that begins with `x-`, but for llguidance's own."""
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
STRING_OR_EXPONENT = re.compile(r'"(?:[^"\\]|\\.)*"|([\d.]+e[-+]\d+)')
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
    return ReplySchema(place, contents["schema"] if is_wrapped else contents).with_required_first(place)


class ReplySchema:
    def __init__(self, place: str, contents: dict[str, Any]) -> None:
        """Stop, naming `place`, unless the schema is valid and a grammar can enforce all of it."""
        self.place, self.contents, draft = place, contents, _draft(place, contents)
        keywords = [keyword for schema in _subschemas(contents) for keyword in schema]
        known = {*draft.VALIDATORS, *HARMLESS, "then", "else"}
        for keyword in keywords:
            if keyword not in known and (keyword == "x-guidance" or not keyword.startswith("x-")):
                hint = 'Add "null" to the `type`.' if keyword == "nullable" else nearest(keyword, known)
                fix = "Remove it." if hint.startswith("Choose") else hint
                raise UserError(f"{place}: '{keyword}' is no known keyword, so it would have no effect. {fix}")
        self.bounds_numbers = not BOUNDS.isdisjoint(keywords)
        self.matcher = _compiled(place, contents)
        self.validator = draft(contents, registry=Registry())  # with a registry of its own, it fetches no `$ref`
        self.order = KeyOrder(self.validator)

    def with_required_first(self, place: str) -> "ReplySchema":
        """Put each object's required properties before the others, as the grammars of llama.cpp and Ollama do."""
        contents = copy.deepcopy(self.contents)
        for each in [each for each in _subschemas(contents) if "properties" in each]:
            order = sorted(each["properties"], key=lambda key: key not in listed(each.get("required")))  # noqa: B023
            each["properties"] = {key: each["properties"][key] for key in order}
        return ReplySchema(place, contents)

    def write(self, value: Any) -> str:
        """Write a value as the grammar allows. A number with bounds may have no exponent there, so 1e-05 is 0.00001."""
        text = dumps(self.order.arranged(value))
        if not self.bounds_numbers:
            return text
        return STRING_OR_EXPONENT.sub(lambda found: f"{Decimal(found[1]):f}" if found[1] else found[0], text)

    def misfit(self, value: Any) -> BadRow | None:
        """Say how a value breaks the schema, or where the grammar would not let a model write it."""
        try:
            if error := exceptions.best_match(self.validator.iter_errors(value)):
                return BadRow("the reply breaks the schema", detail=_in_words(error))
            text = self.write(value).encode(errors="replace")
        except (RecursionError, Unresolvable):
            cause = "a `$ref` leads only to itself, or depends on an inner `$id`"
            raise UserError(f"{self.place}: {cause}. Point each at an entry of the top `$defs`.") from None
        matcher = self.matcher.deep_copy()
        if (taken := matcher.try_consume_tokens(list(text))) == len(text) and matcher.is_accepting():
            return None
        near = text[max(0, taken - 40) : taken + 1].decode(errors="ignore")
        return BadRow("the schema's grammar does not allow the reply", detail=f"it stops at the end of `{near}`")


def _draft(place: str, contents: dict[str, Any]) -> Any:
    """Return the validator's class for the draft that a schema names, and stop if the schema breaks that draft."""
    try:
        draft = validators.validator_for({"$schema": str(contents.get("$schema"))}, Draft202012Validator)
        draft.check_schema(contents)
    except exceptions.SchemaError as error:
        is_null = "type" in error.absolute_path and None in listed(error.instance)
        fix = 'Put quotes round the type "null"' if is_null else "Mend it"
        raise UserError(f"{place}: is no valid JSON Schema: {_in_words(error)}. {fix}.") from None
    except ValueError:
        raise UserError(f"{place}: `$schema` is no address. Remove it.") from None
    return draft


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
        cause = " ".join(problems[0].split())[:300].rstrip(".")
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
