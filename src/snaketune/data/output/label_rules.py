"""The grammar of a reply with several labels."""

from collections.abc import Callable, Iterator

from snaketune.data.output.spec import SEPARATORS, OutputSpec, dumps


def ordered_subsets(spec: OutputSpec, text: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Yield rules by which `from0` is one or more labels in their order. Lark and llama.cpp's GBNF both read them."""
    for number, label in enumerate(spec.labels, 1):
        later = f" ({text(SEPARATORS[0])} from{number})? | from{number}" * (number < len(spec.labels))
        yield f"from{number - 1}", text(dumps(label)) + later
