"""What lm-evaluation-harness does not document: how its tasks load their data, and what they need in order to grade."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lm_eval.api.task import Task


@contextmanager
def loading_data_with(load_dataset: Callable[..., Any]) -> Iterator[None]:
    """Have tasks call this in place of `datasets.load_dataset`. No setting gives the revision of a group's tasks."""
    import datasets

    own = datasets.load_dataset
    datasets.load_dataset, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = load_dataset, False
    try:
        yield
    finally:
        datasets.load_dataset = own


def runs_code(task: "Task") -> bool:
    """Whether the task runs code that the model writes."""
    return getattr(task, "UNSAFE_CODE", False)


def grades_with_antlr(task: "Task") -> bool:
    """Whether it is one of the harness's tasks that load with any antlr, but fail or score too low without 4.11."""
    names = getattr(task.config.process_results, "__globals__", {})
    return names.get("__name__", "").startswith("lm_eval.") and bool(names.keys() & {"parse_latex", "math_equal"})
