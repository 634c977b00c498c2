"""Write each row of a file again, with its own columns and a model's `reply`. After a kill, run it again."""

import argparse
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from snaketune import workflow
from snaketune.build import named_files
from snaketune.build.plan import Plan
from snaketune.cli import model_argument, prompt_options
from snaketune.config import DEFAULT_CONFIG
from snaketune.config.datasets import Dataset
from snaketune.config.section import problems_of
from snaketune.data import sources
from snaketune.data.builders import user_builder
from snaketune.data.defaults import DatasetDefaults
from snaketune.data.formats import output_files
from snaketune.data.images import files as image_files
from snaketune.data.prompts import with_images
from snaketune.data.prompts.from_builder import BuiltPrompts
from snaketune.data.prompts.from_columns import Prompts
from snaketune.data.prompts.source import PromptSource
from snaketune.errors import UserError
from snaketune.inference.decision import Decision
from snaketune.inference.request import SamplingParams
from snaketune.models.resolved import ResolvedModel
from snaketune.release.request_defaults import training_rows
from snaketune.system.user_code import user_function
from snaketune.terminal import count, say

if TYPE_CHECKING:
    from snaketune.inference.client import ModelClient

READING = ("format", "encoding", "sheet", "subset")
BUILDING = ("builder", "options", "columns")

OpenClient = Callable[[list[str]], AbstractContextManager["ModelClient"]]
"""Takes what the rows need of a template."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model of the config, local or an endpoint; releases/NAME; or FILE.gguf")
    parser.add_argument("file", help="anything that a dataset's `source` can be")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="JSONL, JSON, CSV or TSV")
    parser.add_argument("--prompt", metavar="COLUMN", help="default: the one that training read, or a usual name")
    parser.add_argument("--images", metavar="COLUMN", help="default: as for --prompt, if the model reads images")
    parser.add_argument("--column", default="reply", metavar="NAME", help="for the reply (default: reply)")
    prompt_options.add_arguments(parser, "a row's own, or else training's")
    for name in READING:
        parser.add_argument(f"--{name}", help="as for a dataset")
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")


def main(options: argparse.Namespace) -> None:
    from snaketune.inference import batch_prediction

    alone = options.model.endswith(".gguf") and not options.configfile and not DEFAULT_CONFIG.exists()
    plan, out = None if alone else workflow.plan(options.configfile, lenient=True), options.out.expanduser()
    model, open_client = _find(plan, options.model)
    if not 0 <= options.temperature <= 100 or options.max_new_tokens < 1 or not options.column.strip():
        raise UserError("give a --temperature from 0 to 100, --max-new-tokens 1 or more, and a name for --column.")
    trained_on = _trained_on(plan, model)
    system, tools, variables = prompt_options.resolve(model, options)
    dataset = _dataset(system, tools, trained_on, options)
    files = sources.every_file(dataset)
    _require_free(out, plan, [options.file, options.tools, *dataset.files.values()], [file.path for file in files])
    overruled = tuple(part for part in ("system", "tools") if getattr(options, part) is not None)
    prompts = _prompts(list(trained_on.values()), options.prompt, overruled)
    decides = None if options.model.endswith(".gguf") else model and Decision.read(model.calibration)
    added = batch_prediction.added_columns(options.column, bool(decides and decides.output.labels))
    habit = with_images.habit_of(training_rows(model) if model else ())
    columns = [each.columns["images"] for each in trained_on.values() if "images" in each.columns]
    params, faults = SamplingParams(options.temperature, 1, plan.config.seed if plan else 0), Counter[str]()
    with output_files.replacing(out) as file, image_files.temporary_folder() as folder:
        images = with_images.PromptImages(_image_column(options, model), columns, habit, dataset.ignore, folder)
        source = PromptSource(dataset, prompts, files, images, variables)
        found = source.survey(added)
        say("reading " + ", ".join(f"'{column}' as the {part}" for column, part in found.read.items()))
        with open_client(found.features) as client:
            client.quiet = True
            made = batch_prediction.completions(source, client, options.max_new_tokens, params)
            rows = batch_prediction.with_replies(made, found.rows, options.column, faults)
            output_files.write(rows, [*found.columns, *added], out, file)
    listed = ", ".join(f"{number:,} {fault.replace('_', ' ')}" for fault, number in faults.most_common())
    marked = f"; {listed}, marked in {options.column}_fault" if faults else ""
    print(f"{out}: {count(found.rows, 'row')}, {client.cache_hits:,} of them answered earlier{marked}")


def _image_column(options: argparse.Namespace, model: ResolvedModel | None) -> str | None:
    """Return `--images`. By default a column is looked for only where the model is known to read images."""
    from snaketune.inference.llama_cpp import projector
    from snaketune.tokens.image_processor import ImageProcessor

    if options.images is not None or (model and model.spec.endpoint):
        return options.images or ""
    if options.model.endswith(".gguf") or not model:
        return None if projector.beside(Path(options.model).expanduser()) else ""
    sees = model.reads_images if model.spec.data else ImageProcessor(model.processor_files()).exists
    return None if sees else ""


def _find(plan: Plan | None, argument: str) -> tuple[ResolvedModel | None, OpenClient]:
    """Return the model whose training decides the prompts, if it is known, and what opens the client."""
    from snaketune.inference import client_for
    from snaketune.inference.llama_cpp.endpoint import gguf_endpoint

    if plan is None or argument.endswith(".gguf"):
        file = model_argument.gguf_file(argument)
        model = model_argument.model_in(file, plan) if plan else None
        return model, lambda _: gguf_endpoint(file, model_argument.output_for(file, model))
    if plan.config.is_endpoint(argument):
        model = ResolvedModel.from_config(plan.config, argument)
        return model, lambda _: nullcontext(client_for(model))
    named = model_argument.local_model(plan, argument)
    return named.model, lambda features: nullcontext(client_for(named.model, features, named.weights()))


def _trained_on(plan: Plan | None, model: ResolvedModel | None) -> dict[str, Dataset]:
    """Find the datasets whose sources gave the model's prompts."""
    if not plan or not model:
        return {}
    return {name: plan.config.datasets[name] for name in map(plan.config.origin, model.spec.data)}


def _prompts(trained_on: list[Dataset], named: str | None, overruled: tuple[str, ...]) -> Prompts:
    """Read rows by the builder that made all of the model's rows, or else by the columns of its datasets."""
    from snaketune import tasks

    for name in dict.fromkeys(each.builder for each in trained_on if each.builder and not named):
        function = user_function(name)
        builder = user_builder(*function) if function else tasks.builders()[name]
        if builder.only_selects:
            continue
        alike = all(each.changed(*BUILDING) == trained_on[0].changed(*BUILDING) for each in trained_on)
        if alike and not builder.takes_shaped_rows and not builder.reads_ahead:
            return BuiltPrompts(trained_on[0], builder, overruled)
        say(f"warning: its training rows came from the builder {name}, which does not run here. Give such prompts.")
    return Prompts(named, [each.columns for each in trained_on], overruled)


def _require_free(out: Path, plan: Plan | None, named: list[str | None], files: list[Path]) -> None:
    """Refuse an output that cannot be written, or that would change an input."""
    if out.suffix.lower() not in output_files.ENDINGS or not out.parent.is_dir() or out.is_dir():
        endings = ", ".join(output_files.ENDINGS)
        raise UserError(f"--out {out}: give a file in a folder that exists, ending in {endings}.")
    texts = list(filter(None, named))
    if named_files.same_file(out, [*files, *texts]) or any(named_files.reaches(text, out) for text in texts):
        raise UserError(f"--out {out}: is the file that is read, or one of them. Name another.")
    if plan and (use := named_files.use_of(plan, out)):
        raise UserError(f"--out {out}: {use}. Name another.")


def _dataset(system: str | None, tools: Any, trained_on: dict[str, Dataset], options: argparse.Namespace) -> Dataset:
    """Describe the file as a dataset, with the system message and tools for rows that have none."""
    # Where only some training rows had their own, the others got the dataset's.
    given = [DatasetDefaults(name, each) for name, each in trained_on.items()]
    if options.system is None and not system and given and all(each.system == given[0].system for each in given):
        system = given[0].system
    if options.tools is None and not tools and given and all(each.tools == given[0].tools for each in given):
        tools = given[0].tools
    reading = {name: getattr(options, name) for name in READING} | {"source": options.file}
    reading["ignore"] = [name for each in trained_on.values() for name in each.ignore]
    try:
        return Dataset.model_validate(reading | {"system": system or None, "tools": tools or None})
    except ValidationError as error:
        raise UserError("\n".join(f"--{key[0]}: {text}" for key, text in problems_of(error))) from None
