"""Writes a chat template's layout in Go's template language, which is what Ollama runs."""

import os
from itertools import product
from pathlib import Path
from statistics import mode

from snaketune.release.ollama import layout as layouts
from snaketune.release.ollama.known_tools import KnownTools, as_ollama_holds
from snaketune.release.ollama.layout import END, NO_SYSTEM, PLAIN, START, TemplateLayout

ESCAPES = {"\n": "\\n", "\\": "\\\\", '"': "\\x22"}
NO_SUCH_TURN = "this model's template cannot show these messages in this order"


def literal(text: str) -> str:
    """Spell a Go string in printable ASCII with no quote inside, since a Modelfile drops or ends on the rest."""
    spelt = (ESCAPES.get(each) or (each if " " <= each <= "~" else f"\\U{ord(each):08x}") for each in text)
    return f'"{"".join(spelt)}"'


def failing(cause: str) -> str:
    """Return an action that fails the request. Ollama's error holds the name of the template that it lacks."""
    return _actions(f"template {literal(cause)} .")


def write(layout: TemplateLayout, known: KnownTools, think: tuple[str, str] | None) -> str:
    """Write the whole template. `think` are the tags round reasoning, if the model's template knows of any."""
    parts = [Path(__file__).with_name("spellings.gotmpl").read_text().strip(), _hints(layout, think)]
    parts += [*_joints(layout), _objects(known), *([_tools(layout, known)] if layout.has_tools else [])]
    return "\n".join([*parts, *_conversation(layout)])


def _actions(*actions: str) -> str:
    return "".join(f"{{{{- {action} -}}}}" for action in actions)


def _hints(layout: TemplateLayout, think: tuple[str, str] | None) -> str:
    """Ollama reads off a template's source how replies mark reasoning and calls, and whether it takes results.

    From 0.30 it prefers the file's Jinja template unless this one has all of those that the other seems to have.
    """
    hints = _actions("if .Thinking") + think[0] + _actions(".Thinking") + think[1] + _actions("end") if think else ""
    if layout.has_tools:
        hints += _actions("if .ToolCalls") + _call_tag(layout) + _actions(".ToolCalls", "end", 'eq .Role "tool"')
    return _actions("if false", "range .Messages") + hints + _actions("end", "end")


def _call_tag(layout: TemplateLayout) -> str:
    words, call = (layout.between[True, "question", kind] for kind in ("words", "name"))
    tag = layout.between.get((True, "words", "name"), call.removeprefix(os.path.commonprefix([words, call])))
    return tag.partition("{")[0].strip()


def _joints(layout: TemplateLayout) -> list[str]:
    """Define for each kind of part the text before it, by the kind that came last."""
    found = []
    for tools, kind in product((False, True)[: 1 + layout.has_tools], [*layouts.KINDS, END]):
        texts = {key[1]: text for key, text in layout.between.items() if key[::2] == (tools, kind)}
        cases = [(f"eq . {literal(last)}", _actions(literal(text))) for last, text in texts.items()]
        found.append(_defined(_joint(kind, tools), _switch(cases, failing(NO_SUCH_TURN))))
    return found


def _joint(kind: str, tools: bool) -> str:
    return literal(f"before {kind}{', with tools' * tools}")


def _defined(name: str, body: str) -> str:
    return _actions(f"define {name}") + body + _actions("end")


def _switch(cases: list[tuple[str, str]], otherwise: str) -> str:
    branches = [_actions("else " * bool(at) + f"if {test}") + body for at, (test, body) in enumerate(cases)]
    return "\n  ".join(["", *branches, _actions("else") + otherwise + _actions("end")]) if cases else otherwise


def _objects(known: KnownTools) -> str:
    cases = []
    for keys in known.key_orders:
        pairs = [
            _actions(literal(", " * bool(at)), f'template "quoted" {key}', '": "', f'template "value" (index . {key})')
            for at, key in enumerate(map(literal, keys))
        ]
        test = f"eq $keys {literal(''.join(f'{key},' for key in sorted(keys)))}"
        cases.append((test, _actions('"{"') + "".join(pairs) + _actions('"}"')))
    listing = _actions('$keys := ""', "range $key, $each := .", '$keys = printf "%s%s," $keys $key', "end")
    return _defined('"object"', listing + _switch(cases, _actions('template "sorted" .')))


def _tools(layout: TemplateLayout, known: KnownTools) -> str:
    """Ollama sorts a schema's keys and drops those that it does not know, so a known tool is written from memory."""
    cases = [
        (f"eq $held {' '.join(map(literal, as_ollama_holds(tool)))}", _actions(literal(layout.tool_text(tool))))
        for tool in known.schemas
    ]
    before, after = ("", "") if layout.tool_style[0] else ('{"type": "function", "function": ', "}")
    other = _actions(literal(before), 'template "function" .Function', literal(after))
    return _defined('"tool"', _actions("$held := json .Function") + _switch(cases, other))


def _spelt(layout: TemplateLayout, kind: str, value: str) -> str:
    """Write a text in the way that its kind mostly has, or in that of an exception."""

    def written(way: str) -> str:
        return _actions(value if way == PLAIN else f'template "{way}" {value}')

    ways = {key: way for key, way in layout.spelling.items() if key[2] == kind}
    usual, cases = mode(ways.values() or [PLAIN]), []
    for (tools, last, _, calls), way in ways.items():
        tests = [f"(eq $last {literal(last)})", *[_whether(tools, "$.Tools")] * layout.has_tools]
        tests += [_whether(calls, "$calls")] * (kind in ("thought", "words"))
        cases += [(f"and {' '.join(tests)}", written(way))] * (way != usual)
    return _switch(cases, written(usual))


def _whether(wanted: bool, value: str) -> str:
    return value if wanted else f"(not {value})"


def _conversation(layout: TemplateLayout) -> list[str]:
    def before(kind: str) -> str:
        plain, with_tools = (f"template {_joint(kind, tools)} $last" for tools in (False, True))
        return _actions(*(("if $.Tools", with_tools, "else", plain, "end") if layout.has_tools else (plain,)))

    def part(kind: str, value: str, way: str = "") -> str:
        written = _actions(f'template "{way}" {value}') if way else _spelt(layout, kind, value)
        return before(kind) + written + _actions(f"$last = {literal(kind)}")

    def optional(kind: str, value: str) -> str:
        places = [place for (each, *place), shown in layout.shown.items() if each == kind and shown]
        tests = [
            f"(and ({'gt' if current else 'lt'} $at $asked) {_whether(calls, '$calls')})" for current, calls in places
        ]
        wanted = f"(or {value} (not $calls))" if kind == "words" else value
        return _actions(f"if and {wanted} (or false {' '.join(tests)})") + part(kind, value) + _actions("end")

    system = _actions("if and $opens $first.Content") + part("system", "$first.Content") + _actions("end")
    tools = _actions("range $.Tools") + part("tool", ".", "tool") + _actions("end") if layout.has_tools else ""
    call = part("name", "$call.Function.Name") + part("arguments", "$call.Function.Arguments", "value")
    return [
        _actions("$first := index .Messages 0", '$opens := eq $first.Role "system"', f'$last := "{START}"'),
        _actions("if and $opens (not $first.Content)", f'$last = "{NO_SYSTEM}"', "end"),
        _actions("$asked := -1", "range $at, $m := .Messages", 'if eq $m.Role "user"', "$asked = $at", "end", "end"),
        *((tools, system) if layout.tools_first else (system, tools)),
        _actions("range $at, $m := .Messages", "$calls := $m.ToolCalls"),
        _actions('if eq $m.Role "user"') + part("question", "$m.Content"),
        _actions('else if eq $m.Role "tool"') + part("result", "$m.Content"),
        _actions('else if eq $m.Role "assistant"') + optional("thought", "$m.Thinking"),
        optional("words", "$m.Content"),
        _actions("range $call := $calls") + call + _actions("end"),
        _actions('else if ne $m.Role "system"') + failing("this model's template knows no such role"),
        _actions("else if and $at $m.Content") + part("later system", "$m.Content") + _actions("end", "end"),
        _actions('if ne $last "words"') + before(END) + _actions("end"),  # Ollama continues a last reply
    ]
