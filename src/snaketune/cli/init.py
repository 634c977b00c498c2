"""Make a workspace, with git and DVC set up: for a data file, another tool's config, a recipe or the demo."""

import argparse
import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from snaketune import samples, workflow
from snaketune.backends.dvc import dvc_file
from snaketune.cli.import_config import translated
from snaketune.config import DEFAULT_CONFIG
from snaketune.config.formats import FORMATS
from snaketune.errors import UserError, nearest
from snaketune.installation import BUNDLED

SNAKEFILE = """from snaketune.workflow import snakefile


include: snakefile()


rule default:
    localrule: True
    input:
        rules.all.input,
"""
FILES = {
    "Snakefile": SNAKEFILE,
    ".gitignore": "/results/\n/logs/\n/.snaketune/\n/.snakemake/\n/.venv/\n__pycache__/\n",
    ".gitattributes": "# Keys hash bytes, so git must not convert line endings.\n* -text\n",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path)
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--recipe", default="demo", help="the config to start from (default: demo)")
    start.add_argument("--from", dest="file", help="data to train on, or a config of Axolotl or LLaMA-Factory")
    parser.add_argument("--base", metavar="MODEL", help="with --from: the model to start from")
    data = parser.add_argument_group("with --from DATA")
    data.add_argument("--prompt", metavar="COLUMN", help="what the model is asked")
    data.add_argument("--completion", metavar="COLUMN", help="what it should reply")
    data.add_argument("--format", choices=FORMATS, help="default: by the file's ending")
    data.add_argument("--encoding", help="default: utf-8")
    data.add_argument("--sheet", help="of a workbook that has several")


def main(options: argparse.Namespace) -> None:
    folder, bundled = options.directory, BUNDLED
    recipes = {"demo": bundled / DEFAULT_CONFIG} | {p.stem: p for p in (bundled / "config" / "recipes").glob("*.yaml")}
    if options.recipe not in recipes:
        raise UserError(f"there is no recipe '{options.recipe}'. {nearest(options.recipe, recipes)}")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder}: is a file. Name a folder.")
    made = [] if options.file else samples.for_recipe(options.recipe)
    ours = (DEFAULT_CONFIG, "Snakefile", dvc_file.FILE, "profiles/slurm", *(sample.FOLDER for sample in made))
    if taken := next((folder / name for name in ours if (folder / name).exists()), None):
        raise UserError(f"{taken}: exists already, and would be overwritten. Name another folder.")
    if not shutil.which("git"):
        raise UserError("git is not installed, and DVC needs it. Install git.")
    config = _from_file(options).encode() or recipes[options.recipe].read_bytes()
    (folder / DEFAULT_CONFIG).parent.mkdir(parents=True, exist_ok=True)
    (folder / DEFAULT_CONFIG).write_bytes(config)
    shutil.copytree(bundled / "profiles", folder / "profiles", dirs_exist_ok=True)
    with contextlib.chdir(folder):
        for name, text in FILES.items():
            with Path(name).open("a") as file:
                file.write(("\n" if file.tell() else "") + text)
        for sample in made:
            sample.write()
        if not Path(".git").exists():
            _call("git", "init")
        if not Path(".dvc").exists():
            _call(sys.executable, "-m", "dvc", "init")
            _call(sys.executable, "-m", "dvc", "config", "core.analytics", "false")
            _call(sys.executable, "-m", "dvc", "config", "core.check_update", "false")
        try:
            dvc_file.refresh(workflow.plan())
        except UserError as error:
            raise UserError(f"{error}\n{folder} is made. Mend that there, and go on with `snaketune check`.") from None
    steps = [f"cd {shlex.quote(str(folder))}"] * (folder.resolve() != Path.cwd())
    steps += ["snaketune check", "snakemake --cores 1 --resources gpu=1"]
    print(f"Made {folder / DEFAULT_CONFIG}. Next:", *steps, sep="\n  ")


def _from_file(options: argparse.Namespace) -> str:
    """Return the config for `--from`, and print what was found. Without that flag it is empty."""
    from snaketune import importing, scaffold

    choices = scaffold.Choices(*(getattr(options, name) for name in scaffold.Choices._fields))
    flags = [name for name, value in choices._asdict().items() if value]
    if not options.file:
        if flags:
            raise UserError(f"--{flags[0]} goes with --from FILE. Add that, or edit the config afterwards.")
        return ""
    if options.format or not Path(options.file).exists() or importing.is_data(Path(options.file)):
        text, notes = scaffold.first_config(options.file, options.directory, choices)
        print(*notes, sep="\n")
        return text
    if other := next((name for name in flags if name != "base"), None):
        raise UserError(
            f"--{other} is for data, and {options.file} is taken for a config. If it is data, add --format."
        )
    return translated(Path(options.file), options.directory, options.base)


def _call(*command: str) -> None:
    environment = os.environ | {"DVC_NO_ANALYTICS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        raise UserError(f"`{' '.join(command[-2:])}` failed: {done.stderr.strip()}")
