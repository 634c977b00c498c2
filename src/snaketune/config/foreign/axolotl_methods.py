"""What Axolotl's `rl` and its datasets' `type` stand for."""

from typing import Any, NamedTuple


class DatasetType(NamedTuple):
    columns: dict[str, str]
    """Our name for each part, with the column that is read. An empty one is read only if a key names it."""
    keys: dict[str, str] = {}
    """For each part whose column can be named, the dataset's key that does so."""


class Objective(NamedTuple):
    """A way in which Axolotl trains."""

    method: str
    types: dict[str, DatasetType]
    fields: dict[str, str] = {}
    """For a `type` that is a mapping: each part's `field_` key, which is also the default name of its column."""
    copied: dict[str, str] = {}
    """The settings of `train:` that take a key's value, each with that key."""
    fixed: dict[str, Any] = {}
    """The settings of `train:` that it implies."""


_PAIR = {"chosen": "chosen", "rejected": "rejected"}
_RATED = {"prompt": "prompt", "completion": "completion", "label": "label"}
_FORMS = ("chatml", "llama3")

SUPERVISED = Objective(
    "sft",
    {
        "alpaca": DatasetType({"completion": "output"}),  # `input` is optional, and so is left to be found
        "completion": DatasetType({"text": "text"}, {"text": "field"}),
        "chat_template": DatasetType(
            {"messages": "messages", "tools": ""}, {"messages": "field_messages", "tools": "field_tools"}
        ),
    },
    {"prompt": "instruction", "completion": "output"},
)
REWARD_MODEL = Objective(
    "reward",
    {"bradley_terry.chat_template": DatasetType({"prompt": "input", **_PAIR})},
    copied={"center_rewards_coefficient": "center_rewards_coefficient"},
)
_DPO = Objective(
    "dpo",
    {
        "chat_template.default": DatasetType(
            {"prompt": "messages", **_PAIR}, {"prompt": "field_messages"} | {side: f"field_{side}" for side in _PAIR}
        ),
        "chat_template.argilla_chat": DatasetType(_PAIR),
        **{f"{form}.intel": DatasetType({"prompt": "question", **_PAIR}) for form in _FORMS},
        **{f"{form}.ultra": DatasetType({"prompt": "prompt", **_PAIR}) for form in _FORMS},
    },
    {"prompt": "prompt", **_PAIR},
    {name: f"dpo_{name}" for name in ("loss_type", "loss_weights", "label_smoothing")},
)
RL = {
    "dpo": _DPO,
    "ipo": _DPO._replace(copied={}, fixed={"loss_type": "ipo"}),
    "orpo": Objective("orpo", {"chat_template.argilla": DatasetType(_PAIR)}),
    "kto": Objective(
        "kto",
        {f"{form}.ultra": DatasetType(_RATED) for form in _FORMS},
        _RATED,
        {name: f"kto_{name}" for name in ("desirable_weight", "undesirable_weight")},
    ),
}
"""By the value of `rl`."""
