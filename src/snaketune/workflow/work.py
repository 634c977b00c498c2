"""What each kind of stage does. Imports are local, so that a stage loads only the libraries that it uses."""

from pathlib import Path

from snaketune.config import Config
from snaketune.config.references import user_function
from snaketune.errors import UserError
from snaketune.stages import pins
from snaketune.stages.files import RESULTS, read_json, write_text
from snaketune.stages.graph import Stage
from snaketune.terminal import say
from snaketune.workflow import preflight


def do(config: Config, stage: Stage, out: Path, key: str) -> None:
    if stage.kind == "fetch":
        _fetch(stage)
    elif stage.kind == "datasets":
        _prepare(config, stage.name, out)
    elif stage.kind == "tokens":
        _tokenize(config, stage.name, out)
    elif stage.kind == "models":
        from snaketune.training import launch

        for evaluation in config.evals_of(stage.name):
            if config.evals[evaluation].data in config.models[stage.name].data:
                require_test_rows(config, evaluation)
        preflight.require_adapter(config, stage.name)
        launch.train(config, stage.name, out)
    elif stage.kind in ("baselines", "evals"):
        from snaketune.evaluation import run

        require_test_rows(config, stage.evaluation)
        run.evaluate(config, stage, out)
    elif stage.kind == "cascades":
        from snaketune.evaluation import cascade

        cascade.evaluate(config, stage.name, out)
    elif stage.kind == "pushes":
        from snaketune.release import hub

        hub.push(config, stage.name, out)
    elif stage.kind == "releases":
        from snaketune.release import export

        export.export(config, stage.name, out)
    else:
        from snaketune.report import page

        write_text(stage.result, page.render(config, key))


def require_test_rows(config: Config, evaluation: str) -> None:
    data = config.evals[evaluation].data
    if data and not read_json(RESULTS / "datasets" / data / "summary.json")["test"]:
        raise UserError(
            f"evals.{evaluation}: '{data}' has no test rows. Raise its `split.test`, or give `source.test`."
        )


def _fetch(stage: Stage) -> None:
    from snaketune.data import hub

    assert stage.ref
    say(f"getting {stage.ref.repo} at commit {pins.commit_of(stage.ref)[:8]}")
    if stage.ref.kind == "model":
        pins.base_folder(f"{stage.ref.repo}@{stage.ref.revision}")
    else:
        hub.download(stage.ref)


def _prepare(config: Config, name: str, out: Path) -> None:
    from snaketune import tasks
    from snaketune.data import builders, prepare
    from snaketune.tasks import episodes

    dataset = config.datasets[name]
    function = user_function(dataset.builder or "")
    builder = builders.user_builder(*function) if function else tasks.builders().get(dataset.builder or "")
    seed = config.seed if dataset.split.seed is None else dataset.split.seed
    given = episodes.records(dataset, config.seed) if dataset.environment else None
    for line in prepare.describe(prepare.prepare(name, dataset, seed, builder, out, given)):
        say(line)


def _tokenize(config: Config, name: str, out: Path) -> None:
    from snaketune.tokens import added, prepare, templates

    model, base = config.models[name], pins.base_folder(config.base_of(name), weights=False)
    source = (
        RESULTS / config.tokens_of(model.parent) / "tokenizer"
        if model.parent
        else pins.tokenizer_folder(config.base_of(name))
    )
    tokenizer = templates.load_tokenizer(source, config.trusts_code(name))
    datasets = {RESULTS / "datasets" / data: config.datasets[data].skip_bad_rows for data in model.datasets}
    limit, reserved = prepare.context_length(base), added.reserved_by(base)
    summary = prepare.tokenize(name, model, tokenizer, limit, datasets, config.seed, out, reserved)
    for line in prepare.describe(summary):
        say(line)
