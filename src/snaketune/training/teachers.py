"""Whether a teacher can read its student's tokens. It needs no weights, so neither model need be trained yet."""

from snaketune.errors import UserError
from snaketune.hub import pins
from snaketune.models.resolved import ResolvedModel
from snaketune.tokens import added
from snaketune.tokens.loading import context_length, load_tokenizer
from snaketune.tokens.store import TokenRows


def require_same_vocabulary(student: ResolvedModel, teacher: ResolvedModel) -> None:
    """Refuse a teacher whose tokenizer gives any token another id."""
    own, taught = _vocabulary(student), _vocabulary(teacher)
    if differing := own.items() ^ taught.items():
        token = min(differing, key=lambda entry: entry[::-1])[0]
        ids = [f"token {each[token]}" if token in each else "no token" for each in (taught, own)]
        raise UserError(
            f"models.{student.name}.teacher: '{teacher.name}' has another vocabulary ({token!r} is {ids[0]} there, "
            f"and {ids[1]} here), so their probabilities cannot be compared. Have it write a `generate` dataset, "
            "and train on that with `method: sft`."
        )


def require_room(student: ResolvedModel, teacher: ResolvedModel) -> None:
    """Refuse a teacher whose context is shorter than a row. The student's tokens must have been made."""
    limit = context_length(pins.base_folder(teacher.base, weights=False))
    splits = (TokenRows(student.tokens, split) for split in ("train", "test"))
    longest = max(int(rows.lengths.max()) for rows in splits if len(rows))
    if limit and longest > limit:
        raise UserError(
            f"models.{student.name}.train.max_length: the teacher '{teacher.name}' takes {limit:,} tokens, and a row "
            f"has {longest:,}. Set this to {limit} or less."
        )


def _vocabulary(model: ResolvedModel) -> dict[str, int]:
    tokenizer = load_tokenizer(pins.tokenizer_folder(model.base), model.trusts_code)
    for each in reversed(model.ancestors):
        added.add(tokenizer, each.name, each.spec.new_tokens, ())
    return tokenizer.get_vocab()
