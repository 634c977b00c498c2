"""The report, in a real browser too."""

import html
import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
import tiny
from workspaces import model

from snaketune.report import charts

HOSTILE = "</td></table><script>document.title='x'</script><img src=x onerror=alert(1)> &lt;"
# A page beside the report, since the report itself allows no script.
INSPECTOR = """<iframe src="report.html" width="{width}" height="800" onload="
const page = this.contentDocument, all = name => [...page.querySelectorAll(name)];
all('details').forEach(e => e.open = true);
const shown = () => [...new Set(all('.rows tr[class]').filter(e => e.offsetHeight).map(e => e.className))];
const unfiltered = shown(), overflow = page.documentElement.scrollWidth - page.documentElement.clientWidth;
all('.only[value=better]').forEach(e => e.click());
all('details').filter(e => !e.querySelector('.only:checked')).forEach(e => e.remove());
document.body.textContent = JSON.stringify({{
  unfiltered, filtered: shown(), overflow,
  title: page.title, foreign: all('script, img, link, [src]').length, texts: all('.texts td').map(e => e.textContent),
  drawn: all('figure path[style*=&quot;#2a7fb8&quot;], g > rect').map(e => e.getBBox().width),
  headings: all('h2').map(e => e.textContent) }})"></iframe>"""


def test_in_chromium_the_page_stands_alone_fits_a_phone_and_text_stays_text(workspace, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    answers = {"red": "yes", "blue": HOSTILE}
    rows = [{"prompt": f"{HOSTILE} {n} {word}", "completion": answers[word]} for n in range(20) for word in answers]
    tiny.write_rows(Path("chat.jsonl"), [row | {"kind": row["completion"]} for row in rows])
    workspace.build(
        models={"good": model({"max_steps": 60}), "weak": model()},
        evals={
            "e": {"data": "chat", "metrics": ["loss", "exact_match", "macro_f1"], "by": "kind", "max_new_tokens": 3}
        },
        releases={"r": {"model": "good", "require": [{"eval": "e", "metric": "exact_match", "min": 0.1}]}},
    )
    shutil.copy("results/report.html", tmp_path)
    for width in (400, 1300):
        look(tmp_path, width)


def look(tmp_path, width):
    (tmp_path / "look.html").write_text(INSPECTOR.format(width=width))
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--allow-file-access-from-files"]
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        (tmp_path / "look.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (seen["title"], seen["foreign"], seen["overflow"]) == ("snaketune report", 0, 0)
    assert seen["headings"] == ["Releases", "Evaluations", "Models", "Datasets", "Graph"]
    assert ({"is-better", "is-same"} <= set(seen["unfiltered"]), seen["filtered"]) == (True, ["is-better"])
    assert HOSTILE in seen["texts"]
    assert any(text.startswith(HOSTILE) for text in seen["texts"])
    assert sum(width > 100 for width in seen["drawn"]) >= 8  # two loss curves and six stages


def test_a_chart_has_the_same_bytes_under_any_settings_and_its_text_stays_text():
    def drawn():
        return charts.lines("Loss", "step", {"a": [(1, 2.0), (2, 0.5)]}, {f"$x_$ {HOSTILE}": (1, 1)})["svg"]

    with matplotlib.rc_context({"lines.linestyle": ":"}):
        first = drawn()
    assert first == drawn()
    texts = [each.text for each in ElementTree.fromstring(first).iterfind(".//{*}text")]
    assert (texts[:4], texts[-1]) == (["0", "1", "2", "step"], f"$x_$ {HOSTILE}")


def test_it_says_what_each_baseline_was(workspace):
    models = {"a": model(lora={}, quantize="nf4"), "b": model(parent="a"), "c": model()}
    workspace.build(models=models, evals={"e": {"data": "chat"}})
    page = Path("results/report.html").read_text()
    assert "For a, Before is its base base, unquantized. After is scored over 4-bit weights" in page
    assert "For b, Before is its parent a. Both are scored over 4-bit weights. For c, Before is its base base.<" in page
