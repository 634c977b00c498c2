"""The ways to train: TRL's settings for each, and the shapes of row that it takes."""

from typing import Literal, NamedTuple

MethodName = Literal["sft", "dpo", "kto", "reward", "grpo", "distill", "orpo"]

PAIRED = ("dpo", "reward", "orpo")
"""A row of these is a chosen and a rejected sequence, which meet in one pass."""


class Method(NamedTuple):
    settings: str
    """The name of TRL's class."""
    shapes: tuple[str, ...]
    module: str = "trl"


METHODS = {
    "sft": Method("SFTConfig", ("messages", "text")),
    "dpo": Method("DPOConfig", ("preference",)),
    "kto": Method("KTOConfig", ("labelled", "preference")),
    "reward": Method("RewardConfig", ("preference",)),
    "grpo": Method("GRPOConfig", ("prompt", "messages", "preference", "labelled")),
    "distill": Method("GKDConfig", ("messages", "text"), "trl.experimental.gkd"),
    "orpo": Method("ORPOConfig", ("preference",), "trl.experimental.orpo"),
}
