"""The code blocks of docs/tutorial.md."""

import re
from pathlib import Path

PROJECT = Path(__file__).parents[2]
BLOCKS = re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", (PROJECT / "docs/tutorial.md").read_text())
