"""Exports a release: verified weights, the GGUF files that passed, a Modelfile and a model card, in one folder."""

from pathlib import Path

from snaketune.inference.llama_cpp import projector
from snaketune.release import model_card, output, request_defaults, screening, weights
from snaketune.release.gguf import verdicts
from snaketune.release.ollama import modelfile
from snaketune.release.resolved import ResolvedRelease
from snaketune.system import links
from snaketune.system.files import write_text
from snaketune.terminal import say


def export(release: ResolvedRelease, out: Path) -> None:
    """Fill the empty folder `out` with the release, which has passed its gates."""
    dtype, notes = weights.write_release(release, out)
    defaults = request_defaults.defaults_of(request_defaults.training_rows(release.model))
    if passed := [each for each in verdicts.judge_files(release.name, release.spec) if not each.failed]:
        for each in passed:
            links.copy(each.result / verdicts.FILE, out / each.name)
        if (seen_by := passed[0].result / projector.FILE).exists():
            links.copy(seen_by, out / (name := projector.name_in_release(release.name)))
            options = " ".join(projector.Projector(Path(name), projector.sizing(out)).options)
            notes.append(f"Start `llama-server` with `{options}`. There is no Modelfile, since it reads images.")
        else:
            notes += modelfile.write(release, passed[0].name, defaults.system, out)
    usage = model_card.usage(
        out, defaults, [*output.write(release.model, passed[0].result if passed else None, out), *notes]
    )
    write_text(out / "README.md", f"{model_card.text(release)}\n{usage}")
    screening.screen(release.name, out, pushed=release.spec.hub is not None)
    say(f"exported {release.model.name} in {weights.dtype_name(dtype)}, and reloaded it to the same scores")
    for note in notes:
        say(f"warning: {note}")
