"""Write each row of a file again, with its own columns and a model's `reply`. After a kill, run it again."""

import argparse
from pathlib import Path

from pydantic import ValidationError

from snaketune import workflow
from snaketune.cli import chat
from snaketune.config.datasets import Dataset
from snaketune.config.section import problems_of
from snaketune.errors import UserError
from snaketune.stages.lineage import Lineage
from snaketune.terminal import count, say
from snaketune.workspace import current_model

READING = ("format", "encoding", "sheet", "subset")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model of the config, local or an endpoint")
    parser.add_argument("file", help="anything that a dataset's `source` can be")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="JSONL, JSON, CSV or TSV")
    parser.add_argument("--prompt", metavar="COLUMN", help="default: the one that training read, or a usual name")
    parser.add_argument("--column", default="reply", metavar="NAME", help="for the reply (default: reply)")
    parser.add_argument("--system", metavar="TEXT", help="default: the one that all its training rows have, if any")
    parser.add_argument("--tools", metavar="FILE", help="JSON schemas; default: those that all its training rows have")
    parser.add_argument("--temperature", type=float, default=0, help="default: 0, which is greedy, as in evaluation")
    parser.add_argument("--max-new-tokens", type=int, default=512, metavar="N", help="default: 512")
    for name in READING:
        parser.add_argument(f"--{name}", help="as for a dataset")
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")


def main(options: argparse.Namespace) -> None:
    from snaketune.asking import door_to, predictions
    from snaketune.asking.door import Decoding
    from snaketune.data import sources
    from snaketune.data.prompts import Prompts

    plan, name, out = workflow.plan(options.configfile, lenient=True), options.model, options.out.expanduser()
    config = plan.config
    model = Lineage.of(config, name) if config.is_endpoint(name) else current_model(plan, name)
    if model.is_reward_model:
        raise UserError(f"'{name}' is a reward model, which scores replies and writes none. Name another.")
    if not 0 <= options.temperature <= 100 or options.max_new_tokens < 1 or not options.column.strip():
        raise UserError("give a --temperature from 0 to 100, --max-new-tokens 1 or more, and a name for --column.")
    if out.suffix.lower() not in predictions.ENDINGS or not out.parent.is_dir() or out.is_dir():
        raise UserError(
            f"--out {out}: give a file in a folder that exists, ending in {', '.join(predictions.ENDINGS)}."
        )
    trained_on = [config.datasets[config.origin(data)] for data in model.spec.data]
    for builder in dict.fromkeys(each.builder for each in trained_on if each.builder):
        say(f"warning: its training rows came from the builder {builder}, which does not run here. Give such prompts.")
    dataset = _dataset(model, options)
    files = sources.every_file(dataset)
    if out.resolve() in [file.path.resolve() for file in files]:
        raise UserError(f"--out {out}: is the file that is read. Name another.")
    prompts = Prompts({"prompt": options.prompt} if options.prompt else {}, [each.columns for each in trained_on])
    source = predictions.Source(dataset, prompts, files)
    found = predictions.survey(source, predictions.added_columns(options.column))
    door, decoding = door_to(model, found.features), Decoding(options.temperature, 1, config.seed)
    door.quiet = True
    faults = predictions.write(
        predictions.answered(source, door, options.max_new_tokens, decoding), found, options.column, out
    )
    listed = ", ".join(f"{number:,} {fault.replace('_', ' ')}" for fault, number in faults.most_common())
    marked = f"; {listed}, marked in {options.column}_fault" if faults else ""
    print(f"{out}: {count(found.rows, 'row')}, {door.cached:,} of them answered earlier{marked}")


def _dataset(model: Lineage, options: argparse.Namespace) -> Dataset:
    opening, tools = chat.setting(model.spec, options)
    given = {name: getattr(options, name) for name in READING} | {"source": options.file, "tools": tools}
    try:
        return Dataset.model_validate(given | {"system": opening[0]["content"] if opening else None})
    except ValidationError as error:
        raise UserError("\n".join(f"--{key[0]}: {text}" for key, text in problems_of(error))) from None
