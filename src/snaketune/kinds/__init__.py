"""One module for each kind of stage. Here, and nowhere later, a stage's own part is taken out of the config."""

NAMES = (
    "fetch",
    "benchmarks",
    "datasets",
    "tokens",
    "models",
    "calibrations",
    "baselines",
    "evals",
    "cascades",
    "previous",
    "comparisons",
    "gguf",
    "gates",
    "releases",
    "history",
    "report",
    "pushes",
)
"""A kind comes after those that it needs."""
