"""Times Snakemake with nothing to do beside 10 GB of results, and a dry run of 500 models."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import workloads

from snaketune import workflow
from snaketune.build import runner
from snaketune.build.graph import Stage
from snaketune.cli.init import SNAKEFILE
from snaketune.config import Config

GIGABYTES, MODELS = 10, 500


def config_of(models: int) -> str:
    entries = {
        f"m{n}": {"base": "base", "data": "d", "train": {"learning_rate": (n + 1) * 1e-6}} for n in range(models)
    }
    return json.dumps({"datasets": {"d": {"source": "rows.jsonl"}}, "models": entries}, indent=1)


def fill(config: Config, stage: Stage, out: Path, key: str) -> None:
    """Stands in for the work, since only the size of its files matters here. The runner hashes and stamps them."""
    if stage.kind_name == "report":
        stage.result.write_text(f'<meta name="snaketune-key" content="{key}"></html>')
        return
    with (out / "weights").open("wb") as file:
        file.truncate(10**9 if stage.kind_name == "models" else 1)


def seconds(*arguments: str) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        workloads.peak_of("-m", "snakemake", "--cores", "1", "--resources", "gpu=1", *arguments)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        workloads.enter(Path(folder), {})
        Path("base").mkdir()
        files = {
            "Snakefile": SNAKEFILE,
            "rows.jsonl": "",
            "base/config.json": "{}",
            "config/config.yaml": config_of(GIGABYTES),
        }
        for name, text in files.items():
            Path(name).write_text(text)
        plan = workflow.plan()
        for stage in plan.stale:
            runner.run(plan.config, stage, fill)
        print(f"nothing to do, {GIGABYTES} GB of results: {seconds():.2f} s")
        assert Path("output.log").read_text().count("Nothing to be done") == 3
        Path("config/config.yaml").write_text(config_of(MODELS))
        print(f"a dry run of {MODELS} models: {seconds('--dry-run'):.2f} s")


if __name__ == "__main__":
    main()
