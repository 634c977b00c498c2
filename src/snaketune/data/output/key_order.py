"""Puts the keys of a value in the order in which llguidance's grammar for a schema has them."""

import re
from collections.abc import Iterator
from typing import Any

from referencing import Registry
from referencing.jsonschema import DRAFT202012

Located = tuple[Any, Any]
"""A schema, and the resolver of its `$ref`."""


class KeyOrder:
    def __init__(self, validator: Any) -> None:
        self.validator = validator
        self.root = validator.schema, Registry().resolver_with_root(DRAFT202012.create_resource(validator.schema))

    def arranged(self, value: Any) -> Any:
        """Return the value in the schema's order, with 2.0 as 2 where that wants an integer. Unlisted keys go last."""
        return self._arranged(value, [self.root])

    def _arranged(self, value: Any, schemas: list[Located]) -> Any:
        if value is None or isinstance(value, str | bool):
            return value
        rules = [rule for schema in schemas for rule in self._rules(value, *schema)]
        for keyword, rule, *_ in rules:
            for fixed in [rule] if keyword == "const" else rule if keyword == "enum" else ():
                if self.validator.evolve(schema={"const": fixed}).is_valid(value):
                    return int(fixed) if isinstance(fixed, float) and fixed.is_integer() else fixed
        if isinstance(value, list):
            return [self._arranged(item, list(_of_item(index, rules))) for index, item in enumerate(value)]
        if isinstance(value, dict):
            listed = [
                key for kind in ("properties", "required") for each in rules if each[0] == kind for key in each[1]
            ]
            keys = [key for key in dict.fromkeys([*listed, *sorted(value)]) if key in value]
            return {key: self._arranged(value[key], list(_of_property(key, rules))) for key in keys}
        types = [rule if isinstance(rule, list) else [rule] for keyword, rule, *_ in rules if keyword == "type"]
        is_whole = isinstance(value, float) and value.is_integer()
        return int(value) if is_whole and any("integer" in each and "number" not in each for each in types) else value

    def _rules(self, value: Any, schema: Any, resolver: Any) -> Iterator["Rule"]:
        """Yield the keywords that apply to a value, in the order of the text, which is how llguidance merges them."""
        for keyword, rule in schema.items() if isinstance(schema, dict) else ():
            if keyword == "$ref":
                target = resolver.lookup(rule)
                yield from self._rules(value, target.contents, target.resolver)
            elif keyword == "allOf":
                yield from (each for part in rule for each in self._rules(value, part, resolver))
            elif keyword in ("anyOf", "oneOf"):
                fitting = (part for part in rule if self.validator.evolve(schema=part).is_valid(value))
                yield from self._rules(value, next(fitting, None), resolver)
            else:
                yield keyword, rule, schema, resolver


Rule = tuple[str, Any, dict[str, Any], Any]
"""A keyword, its value, the schema that it stands in, and that schema's resolver."""


def _of_item(index: int, rules: list[Rule]) -> Iterator[Located]:
    for keyword, rule, schema, resolver in rules:
        first, rest = (
            ("items", "additionalItems") if isinstance(schema.get("items"), list) else ("prefixItems", "items")
        )
        if keyword == first:
            yield from ((each, resolver) for each in rule[index : index + 1])
        elif keyword == rest and index >= len(schema.get(first, ())):
            yield rule, resolver


def _of_property(key: str, rules: list[Rule]) -> Iterator[Located]:
    for keyword, rule, schema, resolver in rules:
        if keyword == "properties" and key in rule:
            yield rule[key], resolver
        elif keyword == "patternProperties":
            yield from ((each, resolver) for pattern, each in rule.items() if re.search(pattern, key))
        elif keyword == "additionalProperties" and key not in schema.get("properties", ()):
            is_matched = any(re.search(pattern, key) for pattern in schema.get("patternProperties", ()))
            yield from () if is_matched else [(rule, resolver)]
