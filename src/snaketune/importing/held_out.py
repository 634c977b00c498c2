"""Translates which rows are held out, how often they are scored, and whether they choose the result."""

from typing import Any, NamedTuple

from snaketune.config.document import Key
from snaketune.importing.draft import Draft
from snaketune.importing.foreign_keys import ForeignKeys


class Entry(NamedTuple):
    """One of the tool's datasets, as ours."""

    name: str
    settings: dict[str, Any]
    origin: Key


def add_datasets(
    keys: ForeignKeys, draft: Draft, trained: list[Entry], tested: list[Entry], share_key: str, patience_key: str
) -> list[str]:
    """Add the datasets with their splits and evals, and return the names of those that are trained on.

    Held-out rows are validation rows if they choose the step that is kept, and else test rows, which a gate can read.
    """
    share = keys.number(share_key, 0)
    if not 0 <= share < 1:
        keys.refuse(share_key, "rows are held out by a share, not by a count. Give one below 1, such as 0.05.")
        share = 0
    elif share:
        keys.differs(share_key, "a hash of each row decides, so other rows are held out, and the share is approximate.")
    steering = [name for name, on in _steering(keys, patience_key).items() if on]
    split = "validation" if steering else "test"
    names = [draft.add_dataset(*entry) for entry in trained]
    for name in names:
        draft.datasets[name]["split"] = {"test": 0} | ({split: share} if share else {})
    scored = dict.fromkeys(names if share else [], split)
    for entry in tested:
        alike = next((name for name in names if _reading(draft.datasets[name]) == _reading(entry.settings)), None)
        if alike and not share:
            _attach(draft.datasets[alike], entry.settings["source"], split)
            scored[alike] = split
        else:
            scored[draft.add_dataset(entry.name, entry.settings | {"split": {"test": 1}}, entry.origin)] = "test"
    for name, rows in scored.items():
        metric = "preference_accuracy" if draft.takes_pairs else "loss"
        draft.evals[name] = {"data": name, "metrics": [metric]} | ({"split": rows} if rows != "test" else {})
    if scored.keys().isdisjoint(names):
        for name in steering:
            keys.refuse(name, f"needs held-out rows with the columns of the training rows. Set `{share_key}`.")
        for name in filter(keys.has, ("eval_strategy", "evaluation_strategy", "eval_steps", "evals_per_epoch")):
            keys.leave_out(name, "no rows of the model's own datasets are held out, so none is scored while it trains.")
    else:
        _set_schedule(keys, draft)
        if steering:
            _keep_the_best(keys, draft, patience_key)
    return names


def _steering(keys: ForeignKeys, patience_key: str) -> dict[str, Any]:
    return {patience_key: keys.number(patience_key), "load_best_model_at_end": keys.switch("load_best_model_at_end")}


def _reading(dataset: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in dataset.items() if key not in ("source", "split")}


def _attach(dataset: dict[str, Any], source: str | list[str], split: str) -> None:
    """Give a dataset held-out rows from another source. Neither tool removes training rows that repeat them."""
    sources = dataset["source"] if isinstance(dataset["source"], dict) else {"train": dataset["source"]}
    sources[split] = [*sources.get(split, []), *([source] if isinstance(source, str) else source)]
    dataset["source"] = sources
    dataset["split"] = ({} if split == "test" else {"test": 0}) | {"drop_leaks": False}


def _set_schedule(keys: ForeignKeys, draft: Draft) -> None:
    name = "eval_strategy" if keys.has("eval_strategy") else "evaluation_strategy"
    strategy, steps = keys.take(name), keys.number("eval_steps")
    epochs = draft.train["num_train_epochs"]
    if keys.table.find("evals_per_epoch"):  # Axolotl, in which an interval implies the strategy
        if (often := keys.number("evals_per_epoch")) and isinstance(epochs, int | float) and often * epochs > 1:
            steps = 1 / (often * epochs)
        strategy = "steps" if steps else strategy or ("epoch" if often else None)
    if strategy in (None, False, "no"):
        if steps:
            keys.leave_out("eval_steps", "without effect beside the other settings.")
        return
    draft.set("train.eval_strategy", strategy, name)
    draft.set("train.eval_steps", steps if strategy == "steps" else None, "eval_steps")


def _keep_the_best(keys: ForeignKeys, draft: Draft, patience_key: str) -> None:
    if keys.text("metric_for_best_model", "loss") not in ("loss", "eval_loss"):
        keys.refuse("metric_for_best_model", "only the loss is translated. See the model's `early_stopping.metric`.")
    elif keys.switch("greater_is_better"):
        keys.refuse("greater_is_better", "a lower loss is better.")
    if patience := keys.number(patience_key):
        draft.set("early_stopping.patience", patience, patience_key)
        keys.differs(patience_key, "the result is the best step that was checked, whether or not it was saved.")
    elif "eval_strategy" not in draft.train:
        keys.refuse("load_best_model_at_end", "needs `eval_strategy`. Add that.")
    else:
        draft.set("train.load_best_model_at_end", True, "load_best_model_at_end")
        draft.set("train.save_strategy", draft.train["eval_strategy"], "save_strategy")
        if draft.train["eval_strategy"] == "steps":
            draft.set("train.save_steps", keys.number("save_steps", draft.train.get("eval_steps")), "save_steps")
