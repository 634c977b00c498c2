"""No private name of another library is used outside `upstream/`, where each has a test of its behaviour."""

import ast
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import snaketune

SOURCE = Path(snaketune.__file__).parent
DOCUMENTED = {"_replace", "_asdict", "_fields", "_field_defaults", "_make", "_exit"}
"""Of named tuples, and `os._exit`."""
BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}


def is_private(name):
    return isinstance(name, str) and bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in DOCUMENTED


def is_own_object(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(owner, name, ast.Store()) if is_own_object(owner):
                yield name


def imported_by(tree):
    """The full name behind each name that a file imports."""
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    return found


def foreign_bases(definition, imports):
    for base in definition.bases:
        first, dot, rest = ast.unparse(base).partition("[")[0].partition(".")
        if first in imports and not imports[first].startswith("snaketune"):
            yield resolve_name(imports[first] + dot + rest)


def private_names(tree, ours):
    """Those that the file takes from elsewhere. A class may inherit any of `ours`."""
    own, imports = set(defined_in(tree)), imported_by(tree)
    names = {part for full in imports.values() for part in full.split(".")}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) if not is_private(name):
                pass
            case ast.Attribute(owner, name) if ast.unparse(owner).partition(".")[0] in imports:
                names.add(name)
            case ast.Attribute(owner, name) if name not in own and not (is_own_object(owner) and name in ours):
                names.add(name)
            case ast.Call(ast.Name(function), [_, ast.Constant(name), *_]) if function in BY_NAME and name not in own:
                names.add(name)
            case ast.Subscript(ast.Call(ast.Name("vars")) | ast.Attribute(attr="__dict__"), ast.Constant(name)):
                names.add(name)
            case ast.ClassDef() if private := list(filter(is_private, defined_in(node))):
                bases = list(foreign_bases(node, imports))
                names.update(name for name in private if any(hasattr(base, name) for base in bases))
    return set(filter(is_private, names))


def test_no_private_name_is_used_outside_upstream():
    files = [file for file in SOURCE.rglob("*.py") if file.parent != SOURCE / "upstream"]
    trees = {str(file.relative_to(SOURCE)): ast.parse(file.read_text()) for file in files}
    ours = {name for tree in trees.values() for name in defined_in(tree)}
    found = {file: sorted(names) for file, tree in trees.items() if (names := private_names(tree, ours))}
    assert found == {}, "do without each, or wrap it in a function of upstream/, with a test of its behaviour"


@pytest.mark.unit
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("model.config._attn_implementation = None", {"_attn_implementation"}),
        ("import torch\ndef _softmax(x): return torch.ops.aten._softmax(x)", {"_softmax"}),
        ("from torch.utils._pytree import tree_map", {"_pytree"}),
        ("from peft.tuners import _check as check", {"_check"}),
        ("getattr(model, '_modules', None), vars(model)['_buffers']", {"_modules", "_buffers"}),
        ("from torch.nn import Module\nclass Ours(Module):\n def _apply(self): self._buffers", {"_apply", "_buffers"}),
        ("class Ours:\n def _mine(self, other): other._mine(self._inherited._replace())", set()),
    ],
)
def test_the_check_sees_each_way_to_a_private_name(code, expected):
    assert private_names(ast.parse(code), {"_inherited"}) == expected
