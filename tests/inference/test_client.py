"""The client over a model whose replies are written down: keys, seeds, the cache and streams."""

from pathlib import Path

import pytest
import tiny

from snaketune.data.messages import Completion
from snaketune.inference.cache import ReplyCache
from snaketune.inference.local import LocalClient
from snaketune.inference.request import GREEDY, Request, SamplingParams
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.replies import ReplyParser

pytestmark = pytest.mark.unit
ROW, HOT = {"prompt": [{"role": "user", "content": "red"}]}, SamplingParams(0.7, 0.9, 3)


class Reciting:
    """Gives the same tokens to every request, one at a time."""

    def __init__(self, ids):
        self.ids, self.requests = ids, []

    def generate(self, requests, params, stops, on_tokens, quiet=True):
        self.requests += requests
        made = []
        for number, request in enumerate(requests):
            ids = self.ids[: request.max_tokens]
            for count in range(1, len(ids) + 1):
                so_far = Completion(ids=ids[:count], stopped=ids[count - 1] in stops)
                on_tokens(number, so_far, count == len(ids))
            made.append(so_far)
        return made


@pytest.fixture(scope="module")
def reader():
    return ReplyParser(Encoder(tiny.tokenizer(), 64))


@pytest.fixture
def client_saying(reader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, cache=None: LocalClient(
        Reciting([*reader.encoder.tokenizer.encode(text), reader.stops[0]]), reader, 64, cache, quiet=True
    )


def test_keys_and_seeds_are_those_of_the_replies_that_were_paid_for(client_saying):
    prepare, request = client_saying("").prepare, Request({}, 9, sample=2, prompt=[5, 6])
    assert prepare(request, GREEDY).key[:24] == "6ffb326de20f6729587b3768"
    assert prepare(request, HOT).key[:24] == "a6d90696481a17a67fd62b7a"
    assert prepare(request, HOT).seed == (0xA6D90696481A17A6,)
    assert prepare(request, HOT._replace(top_k=5)).key != prepare(request, HOT).key


def test_equal_requests_cost_one_reply_unless_each_has_its_own_seed(client_saying):
    client, seeds = client_saying("blue"), [(1, 2, number) for number in range(3)]
    assert [each.content for each in client.generate([Request(ROW, 9)] * 3, HOT)] == ["blue"] * 3
    client.generate([Request(ROW, 9, seed=seed) for seed in seeds], HOT)
    assert [each.seed for each in client.model.requests[1:]] == seeds
    assert not list(Path().iterdir())


def test_a_completion_says_how_it_ended_and_the_context_bounds_it(client_saying):
    client = client_saying("red blue", ReplyCache("m"))
    long = {"prompt": [{"role": "user", "content": "red " * 99}]}
    requests = [Request(ROW, 9), Request(ROW, 1), Request({}, 9, prompt=[5] * 63), Request(long, 9)]
    found = client.generate(requests)
    assert [each.fault for each in found] == ["", "cut_off", "cut_off", "too_long"]
    assert [each.finish_reason for each in found[:2]] == ["stop", "length"]
    assert (client.generate(requests), len(client.model.requests)) == (found, 3)


def test_a_stream_grows_to_the_reply_holds_back_a_stop_string_and_is_not_cached(client_saying):
    client, shown = client_saying("red blue lamp", ReplyCache("m")), []
    whole = client.stream(Request(ROW, 9), GREEDY, lambda _, content: shown.append(content))
    assert shown[0] != shown[-1] == whole.content == "red blue lamp"
    shown.clear()
    cut = client.stream(Request(ROW, 9), SamplingParams(stop=("ue la",)), lambda _, content: shown.append(content))
    assert (cut.content, cut.finish_reason) == ("red bl", "stop")
    assert all(cut.content.startswith(each) for each in shown)
    assert not list(Path().iterdir())
