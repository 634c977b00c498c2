"""Reads tool schemas in any provider's spelling as those of OpenAI's chat completions, which templates expect."""

from typing import Any

from snaketune.data.json_values import structured
from snaketune.data.tracked_keys import TrackedKeys, plain
from snaketune.data.unread_keys import settle, take_cache_marks
from snaketune.errors import BadRow

Tool = dict[str, Any]

PARAMETERS = ("parameters", "input_schema", "parameters_json_schema")
SHOWN = ("strict", "required", "return", "returns", "response", "responses", "input_examples")
"""Usual keys that reach the template as they are."""
FOR_THE_PROVIDER = (
    *("type", "strict", "defer_loading", "allowed_callers", "eager_input_streaming", "behavior"),
    *("output_schema", "response_json_schema"),
)
KEYWORDS = {
    plain(word): word
    for word in (
        *("anyOf", "additionalProperties", "propertyOrdering", "$ref", "$defs"),
        *(f"{end}{what}" for end in ("min", "max") for what in ("Items", "Length", "Properties")),
    )
} | {"ref": "$ref", "defs": "$defs"}


def read_tools(value: Any, field: str) -> list[Tool]:
    """Read one schema, a list of them, or the JSON text of either."""
    given = structured(value, field) if value else []
    tools = [structured(tool, field) for tool in (given if isinstance(given, list) else [given])]
    return [made for index, tool in enumerate(tools) for made in _entry(tool, f"{field or 'tools'}[{index}]")]


def _entry(tool: Any, path: str) -> list[Tool]:
    """Read an entry of the list. Gemini's holds several tools, and Bedrock's may be a cache mark."""
    if not isinstance(tool, dict) or not isinstance(tool.get("function", tool), dict):
        raise BadRow("should be a list of tool schemas", path)
    keys = TrackedKeys(tool, path)
    take_cache_marks(keys)
    if "function" in tool:
        keys.take("type")
        made = [tool | {"function": _function(keys.take("function"), keys.at("function"))}]
        made[0].pop("cache_control", None)
    elif "functionDeclarations" in keys:
        listed, at = keys.take("functionDeclarations"), keys.at("functionDeclarations")
        listed = listed if isinstance(listed, list) else [listed]
        made = [_wrapped(_function(each, f"{at}[{n}]", from_gemini=True)) for n, each in enumerate(listed)]
    elif "toolSpec" in keys:
        made = [_wrapped(_function(keys.take("toolSpec"), keys.at("toolSpec")))]
    elif "cachePoint" in keys:
        made = []
    else:
        return [_wrapped(_function(tool, path))]
    settle(keys)
    return made


def _wrapped(function: dict[str, Any]) -> Tool:
    return {"type": "function", "function": function}


def _function(given: Any, path: str, from_gemini: bool = False) -> dict[str, Any]:
    """Return a function's schema: as it is if it has the usual form, else rewritten. Unknown keys stay in it."""
    keys = TrackedKeys(given, path, SHOWN)
    take_cache_marks(keys)
    name, description, parameters = keys.take("name"), keys.take("description"), keys.take(*PARAMETERS)
    kind = keys.peek("type")
    if kind not in (None, "function", "custom") and description is None and parameters is None:
        raise BadRow("a provider's own tool has no schema", path, f"type {kind!r:.40}; write it as a function")
    if not isinstance(name, str):
        raise BadRow("a tool has no name", path, f"it has {', '.join(map(str, given)) or 'no keys'}"[:100])
    is_usual = given.get("name") == name and given.get("parameters") is parameters and kind != "function"
    if is_usual and not from_gemini:
        for key in SHOWN:
            keys.take(key)
        has_object = parameters is None and any(isinstance(value, dict) for value in keys.unread().values())
        settle(keys, "parameters" if has_object else "")
        return given
    if isinstance(parameters, dict) and "input_schema" in keys and "json" in parameters:  # Bedrock's wrapper
        wrapper = keys.open(parameters, keys.at("input_schema"))
        parameters = structured(wrapper.take("json"), wrapper.at("json"))
    elif from_gemini and "parameters" in keys:
        parameters = _from_openapi(parameters)
    keys.pass_over(*FOR_THE_PROVIDER)
    shown = {key: keys.take(key) for key in SHOWN if key not in FOR_THE_PROVIDER}
    left = settle(keys, "parameters" if parameters is None and dict in map(type, keys.unread().values()) else "")
    own = {"name": name, "description": description, "parameters": parameters} | shown
    own |= {key: value for key, value in given.items() if f"{path}.{key}" in left}
    return {key: value for key, value in own.items() if value is not None}


def _from_openapi(schema: Any) -> Any:
    """Rewrite Gemini's kind of schema as a JSON schema: its types are in capitals, and its SDK writes snake case."""
    if isinstance(schema, list):
        return list(map(_from_openapi, schema))
    if not isinstance(schema, dict):
        return schema
    made: dict[str, Any] = {}
    for spelt, value in schema.items():
        key = KEYWORDS.get(plain(spelt)) or spelt
        if key == "type" and isinstance(value, str):
            made[key] = value.lower()
        elif key in ("properties", "$defs") and isinstance(value, dict):
            made[key] = {name: _from_openapi(each) for name, each in value.items()}
        elif value is not None:
            made[key] = _from_openapi(value) if key in ("items", "anyOf", "additionalProperties") else value
    return made
