"""Times a whole run of three tiny models and their evals, with stages forked and with each started by itself."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import made_up

from snaketune.system import forking

ENGINES = {"snakemake": ["snakemake", "--cores", "1", "--resources", "gpu=1"], "dvc": ["dvc", "repro"]}


def seconds(engine: str, forks: bool) -> float:
    variables = os.environ | {forking.SWITCH: str(int(forks)), "DVC_NO_ANALYTICS": "1"}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*command: str, check: bool = True) -> None:
            subprocess.run(command, cwd=folder, env=variables, capture_output=True, check=check)

        run("snaketune", "init", ".")
        made_up.save_base(folder / "base", "tiny")
        made_up.save_rows(folder / "rows.jsonl", made_up.spider, 48)
        models = {
            f"m{number}": {"base": "base", "data": "rows", "train": {"max_steps": 4, "learning_rate": number / 1000}}
            for number in (1, 2, 3)
        }
        evals = {"e": {"data": "rows", "metrics": ["loss", "exact_match"], "max_new_tokens": 4}}
        config = {"datasets": {"rows": {"source": "rows.jsonl"}}, "models": models, "evals": evals}
        (folder / "config/config.yaml").write_text(json.dumps(config))
        run("snaketune", "run", "--dvc-plan", check=False)  # which writes dvc.yaml anew
        began = time.perf_counter()
        run(*ENGINES[engine])
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", nargs="+", default=list(ENGINES), choices=ENGINES)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for engine in options.engine:
        pairs = [(seconds(engine, False), seconds(engine, True)) for _ in range(options.repeats)]
        alone, forked = map(statistics.median, zip(*pairs, strict=True))
        print(f"{engine}: {alone:.1f} s by themselves, {forked:.1f} s forked; {forked / alone:.2f} of the time")


if __name__ == "__main__":
    main()
