"""Puts a model's `output` into its release."""

from pathlib import Path

from snaketune.inference.decision import Decision
from snaketune.inference.llama_cpp import grammar
from snaketune.models.resolved import ResolvedModel
from snaketune.system import links


def write(model: ResolvedModel, gguf_result: Path | None, out: Path) -> list[str]:
    """Write output.json, and the grammar of a GGUF file if one goes out. Return what the model card says of them."""
    if not (decision := Decision.read(model.calibration)):
        return []
    decision.write(out)
    what = "labels" if decision.output.labels else "schema"
    said = [
        f"It was evaluated with its replies held to the {what} in `output.json`, as `snaketune serve` holds them. "
        f"Another server needs the {what} in each request, or the model writes freely."
    ]
    if gguf_result:
        links.copy(gguf_result / grammar.FILE, out / grammar.FILE)
        said.append(f"Start `llama-server` with `--grammar-file {grammar.FILE}`.")
    if least := decision.abstain_below:
        said.append(f"Under snaketune alone, it abstains where a label's probability is below {least}.")
    return said
