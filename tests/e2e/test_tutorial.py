"""docs/tutorial.md, followed as a reader would: its commands are run, and its output compared."""

import csv
import json
import os
import re
import shutil
import signal
from contextlib import ExitStack, suppress

import pytest
from huggingface_hub import constants
from llama import answer, free_port
from tutorial import BLOCKS, PROJECT
from workspaces import Workspace, wait_for


def form(text):
    """Without what differs between machines: figures, the widths of columns, and whether a change is noise."""
    return " ".join(re.sub(r"[-+]?\d[\d.,]*( (better|worse|noise))?", "0", text).split())


def not_printed(shown, printed):
    """The parts of the page's output that the command did not print."""
    parts = (part for line in shown.splitlines() for part in line.split("..."))
    return [part for part in parts if form(part) not in form(printed)]


def stop(server):
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGINT)
    said = server.communicate(timeout=60)[0]
    print(said)
    assert "Traceback" not in said


def follow(home):
    """Yields each block of commands with what it printed, and each block of output with None."""
    space, port = Workspace(PROJECT), free_port()
    variables = {"HOME": str(home), "HF_HOME": constants.HF_HOME, "no_proxy": "127.0.0.1"}
    with ExitStack() as servers:
        for language, text in BLOCKS:
            if language == "text":
                yield text, None
                continue
            assert language == "sh"
            command = ("bash", "-e", "-o", "pipefail", "-c", text.replace("8000", str(port)))
            if text.startswith("snaketune serve"):
                server = space.start(*command, **variables)
                servers.callback(stop, server)
                wait_for(lambda server=server: server.poll() is not None or answer(port, "/health"), 300)
                continue
            yield text, space.run(*command, fails="# this run fails" in text, **variables)
            if moved := re.search(r"(?m)^cd ~/(\S+)$", text):
                space = Workspace(home / moved[1])


@pytest.mark.slow
def test_the_tutorial_leads_from_a_csv_to_a_served_model(tmp_path):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    outputs, untrue = [], []
    for text, printed in follow(tmp_path):
        if printed is None:
            untrue += not_printed(text, outputs[-1][1])
        else:
            print(f"$ {text}{printed}")
            outputs.append((text, printed))
    assert not untrue

    runs = [printed for text, printed in outputs if "snakemake" in text]
    assert ["] training on the" in each for each in runs] == [True, True, True, False]
    assert ["is withheld" in each for each in runs] == [False, False, True, False]
    assert not re.search(r"\[(datasets|tokens|baselines)/", runs[2])

    folder = tmp_path / "helpdesk"
    assert json.loads((folder / "results/gates.json").read_text())["helpdesk"]["passed"]
    assert "passed its gates" in (folder / "results/report.html").read_text()
    routed = csv.DictReader((folder / "routed.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [row["reply"] for row in routed] == ["delivery", "billing", "account"]
    assert json.loads(outputs[-1][1])["choices"][0]["message"]["content"] == "returns"
