"""Keys that no reader took are reported by their paths."""

import pytest

from snaketune.data.tracked_keys import TrackedKeys
from snaketune.data.unread_keys import UnreadKeys
from snaketune.errors import BadRow

pytestmark = pytest.mark.unit


def test_what_is_neither_taken_nor_harmless_nor_empty_is_reported_by_its_path():
    message = {"Content": "Hi", "audio": {"id": "a"}, "refusal": None, "annotations": [], "loss": False}
    reply = TrackedKeys({"requestId": "r", "choices": [{"message": message}]}, harmless={"request_id"})
    inner = reply.open(reply.take("choices")[0], "choices[0]").child("message")
    assert inner.take("content") == "Hi" and inner.peek("loss") is False
    assert reply.unread() == {"choices[0].message.audio": {"id": "a"}, "choices[0].message.loss": False}


def test_a_second_spelling_stays_unread_unless_it_says_the_same():
    keys = TrackedKeys({"content": "", "text": "a", "value": "a", "body": "b", "Text": "c"})
    assert keys.take("content", "text", "value", "body") == "a"
    assert keys.unread() == {"body": "b", "Text": "c"}


def test_something_else_in_place_of_an_object_is_named():
    with pytest.raises(BadRow, match="usage"):
        TrackedKeys({"usage": [1]}).child("usage")


def test_a_key_counts_once_a_row_whatever_its_index():
    found = UnreadKeys()
    assert found.describe() == ""
    found.add(["messages[0].mood", "messages[3].mood"], "a.jsonl:1")
    found.add(["messages[1].mood"], "a.jsonl:2")
    assert found.describe() == "`messages[].mood` (2, first at a.jsonl:1)"
