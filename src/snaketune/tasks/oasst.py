"""The `oasst_pairs` builder: OpenAssistant's messages as preference pairs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from snaketune.config.section import listed
from snaketune.data.builders import Builder
from snaketune.data.json_values import text_of
from snaketune.data.records import Record, Row, cell
from snaketune.data.shapes import VERDICTS
from snaketune.errors import BadRow, LeftOut, UserError


def oasst_pairs(
    records: Iterable[Record], language: str | list[str] | None = None, limit: int | None = None
) -> Iterator[Record]:
    """Make a pair of each tree: its first prompt, and its best-ranked and worst-ranked reply. Rank 0 is best.

    It reads flat messages or nested trees. Pairs are in the order of their prompts' ids, so the source's order does
    not matter, and `limit` keeps the first of them. Every other message is counted by why it is left out.
    """
    if limit is not None and (type(limit) is not int or limit < 1):
        raise UserError(f"options.limit: should be a whole number above 0, not {limit!r}.")
    languages = None if language is None else {str(each).casefold() for each in listed(language)}
    prompts: dict[str, Record] = {}
    replies: dict[str, list[tuple[float, str, Record]]] = defaultdict(list)
    for record in (message for each in records for message in _flat(each)):
        try:
            if record.fault:
                raise record.fault
            identity, parent = (text_of(cell(record.row, key), key).strip() for key in ("message_id", "parent_id"))
            _require_usable(record.row, identity)
            if parent:
                replies[parent].append((_rank(record.row), identity, record))
            elif languages is not None and str(cell(record.row, "lang")).casefold() not in languages:
                raise LeftOut("a prompt in another language")
            elif prompts.setdefault(identity, record) is not record:
                raise LeftOut("a repeated prompt")
        except BadRow as fault:
            yield record._replace(fault=fault)
    pairs = []
    for identity, prompt in sorted(prompts.items()):
        ranked = [(rank, reply) for rank, _, reply in sorted(replies.pop(identity, []), key=lambda each: each[:2])]
        texts = [cell(reply.row, "text") for _, reply in ranked]
        if len(ranked) < 2 or ranked[0][0] == ranked[-1][0] or texts[0] == texts[-1]:
            yield from _left_out([prompt, *(reply for _, reply in ranked)], "in a tree without two ranked replies")
            continue
        yield from _left_out((reply for _, reply in ranked[1:-1]), "neither the best nor the worst reply")
        pair = {"prompt": cell(prompt.row, "text"), "chosen": texts[0], "rejected": texts[-1]}
        pairs.append(Record(prompt.place, pair | {"message_tree_id": identity, "lang": cell(prompt.row, "lang")}))
    yield from _left_out(
        (each[2] for group in replies.values() for each in group), "not a reply to a usable first prompt"
    )
    yield from islice(pairs, limit)
    yield from _left_out((pair for pair in pairs[limit or len(pairs) :] for _ in range(3)), "in a pair past the limit")


def _flat(record: Record) -> Iterator[Record]:
    waiting: list[Row] = [tree if isinstance(tree := cell(record.row, "prompt"), dict) else record.row]
    while waiting:
        message = waiting.pop()
        yield record._replace(row={key: value for key, value in message.items() if key != "replies"})
        below = message.get("replies")
        for reply in below if isinstance(below, list) else []:
            waiting.append((reply if isinstance(reply, dict) else {}) | {"parent_id": message.get("message_id")})


def _require_usable(message: Row, identity: str) -> None:
    def says(column: str) -> bool | None:
        return VERDICTS.get(str(cell(message, column)).strip().lower())

    if not identity or cell(message, "text") is None:
        raise BadRow("is missing", "text" if identity else "message_id", "oasst_pairs reads OpenAssistant's messages")
    if says("deleted"):
        raise LeftOut("deleted")
    if says("review_result") is False:
        raise LeftOut("rejected in review")


def _rank(reply: Row) -> float:
    given = text_of(cell(reply, "rank"), "rank").strip()
    try:
        rank = math.nan if given.lower() in ("", "none", "null") else float(given)
    except ValueError:
        raise BadRow("should be a number", "rank") from None
    if math.isnan(rank):
        raise LeftOut("unranked")
    return rank


def _left_out(records: Iterable[Record], cause: str) -> Iterator[Record]:
    return (record._replace(fault=LeftOut(cause)) for record in records)


BUILDERS = {"oasst_pairs": Builder(oasst_pairs, reads_ahead=True)}
