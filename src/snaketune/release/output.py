"""Puts a model's `output` into its release, in the forms that servers take."""

from pathlib import Path

from snaketune.inference.decision import Decision
from snaketune.inference.llama_cpp import grammar
from snaketune.models.resolved import ResolvedModel


def write(model: ResolvedModel, out: Path) -> list[str]:
    """Write output.json and the file for llama.cpp, and return what the model card says of them."""
    if not (decision := Decision.read(model.calibration)):
        return []
    decision.write(out)
    options = " ".join(grammar.write(decision.output, out))
    what = "labels" if decision.output.labels else "schema"
    said = [
        f"It was evaluated with its replies held to the {what} in "
        f"`output.json`. `snaketune serve` holds them so, and `llama-server` does with `{options}`. Another server "
        f"needs the {what} in each request, or the model writes freely."
    ]
    if decision.abstain_below:
        said.append(
            f"Under snaketune alone, it abstains where a label's probability is below {decision.abstain_below}."
        )
    return said
