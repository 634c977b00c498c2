"""The ways to train: TRL's settings for each, and the shapes of row that it takes."""

from typing import Literal, NamedTuple

MethodName = Literal["sft", "dpo", "kto", "reward", "grpo"]


class Method(NamedTuple):
    settings: str
    """The name of TRL's class."""
    shapes: tuple[str, ...]


METHODS = {
    "sft": Method("SFTConfig", ("messages", "text")),
    "dpo": Method("DPOConfig", ("preference",)),
    "kto": Method("KTOConfig", ("labelled", "preference")),
    "reward": Method("RewardConfig", ("preference",)),
    "grpo": Method("GRPOConfig", ("prompt", "messages", "preference", "labelled")),
}
