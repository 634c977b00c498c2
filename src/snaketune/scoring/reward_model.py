"""A trained reward model, as the judge of generated replies."""

import numpy as np

from snaketune.data.images.content import images_of
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply
from snaketune.errors import BadRow, UserError
from snaketune.inference.torch_model import TorchModel
from snaketune.models import loading
from snaketune.models.resolved import ResolvedModel
from snaketune.scoring.metric import Score
from snaketune.tokens.encoding import TOO_LONG, Encoder
from snaketune.tokens.loading import context_length, load_tokenizer
from snaketune.tokens.store import Tokens


class RewardModel:
    """A `method: reward` model of the config, loaded to score replies."""

    def __init__(self, judge: ResolvedModel) -> None:
        self.name, weights = judge.name, loading.trained_weights(judge)
        tokenizer = load_tokenizer(weights.adapter or weights.folder, weights.trust_remote_code)
        self.encoder = Encoder(tokenizer, context_length(weights.folder) or 2**31)
        self.model = TorchModel(weights)
        self.model.load()

    def score(self, rows: list[Row], replies: list[str]) -> list[Score]:
        """Return a score for each reply to its row's prompt, or why there is none."""
        sequences: list[Tokens | str] = []
        for row, reply in zip(rows, replies, strict=True):
            if images_of(row):
                raise UserError(
                    f"the reward model '{self.name}' reads no images, and a row has one. Use a judge that does."
                )
            messages = [*before_last_reply(row), {"role": "assistant", "content": reply}]
            try:
                ids, _ = self.encoder.for_row(row).scored(messages, row.get("tools"), checked=False)
                sequences.append(after_last(np.array(ids, np.uint32)))
            except BadRow as fault:
                sequences.append("too_long" if fault.cause == TOO_LONG else "skipped")
        scorable = [sequence for sequence in sequences if isinstance(sequence, Tokens)]
        scores = iter(self.model.log_probs(scorable).tolist())
        return [sequence if isinstance(sequence, str) else next(scores) for sequence in sequences]


def after_last(ids: np.ndarray) -> Tokens:
    """Mark a sequence to be scored at its last token.

    The forward pass scores the token before each target, so a stand-in target follows the last one.
    """
    return Tokens(np.append(ids, ids[-1:]), np.arange(len(ids) + 1) == len(ids))
