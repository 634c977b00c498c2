"""CONTRIBUTING.md's example of a new file format works as it is written: one file, and one entry of the table."""

import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pyarrow.feather
import pytest
from raw_data import build, pairs, scratch  # noqa: F401

from snaketune.config import formats

pytestmark = pytest.mark.unit


def test_the_example_reads_feather_files(monkeypatch):
    page = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text()
    section = page.partition("## Add a file format")[2].partition("\n## ")[0]
    reader, entry = map(textwrap.dedent, re.findall(r"```python\n(.*?) *```", section, re.DOTALL))
    exec(reader, vars(module := ModuleType("snaketune.data.formats.feather")))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for name, value in eval(f"{{{entry}}}", vars(formats)).items():
        monkeypatch.setitem(formats.FORMATS, name, value)
    pyarrow.feather.write_feather(pyarrow.table({"prompt": ["007"], "completion": ["None"]}), "a.feather")
    assert pairs(build("a.feather")[0]) == [("007", "None")]
