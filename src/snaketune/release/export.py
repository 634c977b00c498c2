"""Exports a release: verified weights, the GGUF files that passed, a Modelfile and a model card, in one folder."""

from pathlib import Path

from snaketune.data.rows import read_rows
from snaketune.release import model_card, request_defaults, screening, weights
from snaketune.release.gguf import verdicts
from snaketune.release.ollama import known_tools, modelfile
from snaketune.release.resolved import ResolvedRelease
from snaketune.system import links
from snaketune.system.files import read_json, write_text
from snaketune.terminal import say
from snaketune.tokens.loading import load_tokenizer


def export(release: ResolvedRelease, out: Path) -> None:
    """Fill the empty folder `out` with the release, which has passed its gates."""
    dtype, notes = weights.write_release(release, out)
    defaults = request_defaults.defaults_of(request_defaults.training_rows(release.model))
    if passed := [each for each in verdicts.judge_files(release.name, release.spec) if not each.failed]:
        for each in passed:
            links.copy(each.result / verdicts.FILE, out / each.name)
        notes += _write_modelfile(release, passed[0].name, defaults.system, out)
    write_text(out / "README.md", f"{model_card.text(release)}\n{model_card.usage(out, defaults, notes)}")
    screening.screen(release.name, out, pushed=release.spec.hub is not None)
    say(f"exported {release.model.name} in {weights.dtype_name(dtype)}, and reloaded it to the same scores")
    for note in notes:
        say(f"warning: {note}")


def _write_modelfile(release: ResolvedRelease, gguf_file: str, system: str, out: Path) -> list[str]:
    """Return what Ollama cannot do for this model. Its tools are those of all training rows, replayed ones too."""
    tokenizer = load_tokenizer(out, release.model.trusts_code)
    rows = (row for data in release.model.datasets.values() for row in read_rows(data / "train.jsonl"))
    made = modelfile.build(gguf_file, tokenizer, read_json(out / weights.GENERATION), known_tools.in_rows(rows), system)
    write_text(out / "Modelfile", made.text)
    return made.notes
