"""Samples a group of replies to each of a step's prompts, from the model in training. Ranks divide the groups."""

import numpy as np
from accelerate.utils import gather_object

from snaketune.compute.cpu import cpu_matmul
from snaketune.data.rows import has_turns, reference_reply
from snaketune.inference.local import LocalClient
from snaketune.inference.request import Request, SamplingParams
from snaketune.inference.torch_model import TorchModel
from snaketune.rollouts.player import Player
from snaketune.rollouts.trajectory import Trajectory
from snaketune.tokens.encoding import Sequence
from snaketune.tokens.store import TokenRows, Tokens
from snaketune.training import fsdp
from snaketune.training.context import RunContext
from snaketune.training.vllm import VllmClient


class GroupSampler:
    """Each reply has a seed of its own, so it depends neither on its batch nor on the number of ranks."""

    def __init__(self, run: RunContext) -> None:
        self.run, self.args = run, run.args
        # FSDP gathers the weights at other addresses each time.
        model = TorchModel(run.runner, room_to_keep=0 if run.sharded else run.spare_bytes)
        run.on_low_memory += [model.kept.give_up] if model.kept else []
        self.client = (
            VllmClient(run)
            if self.args.use_vllm
            else LocalClient(model, run.reader, run.context_length, quiet=True, decision=run.decision)
        )
        self.player = run.held.enter_context(Player(f"models.{run.trainee.name}", run.spec, training=True))

    def own_part(self, replies: int) -> slice:
        """Say which of a step's replies this rank samples and scores: whole groups."""
        size, ranks, rank = self.args.num_generations, self.args.world_size, self.args.process_index
        return slice(*(-(-(replies // size) * edge // ranks) * size for edge in (rank, rank + 1)))

    def sample(self, rows: TokenRows, chosen: list[int]) -> list[Trajectory]:
        """Sample for the chosen rows, group after group. Every rank calls this, and gets all the step's replies."""
        args, step, limit = self.args, self.run.state.global_step, self.args.max_completion_length
        numbers = [row for row in chosen for _ in range(args.num_generations)]
        details = {row: rows.details(row) for row in chosen}
        whole_step = [
            Trajectory(details[row], reference_reply(details[row]), rows.place(row), sample)
            for sample, row in enumerate(numbers)
        ]
        own = whole_step[self.own_part(len(whole_step))]
        seed = args.seed * 2**20 + step
        params = SamplingParams(
            args.temperature, args.top_p, seed, args.top_k, args.min_p or 0, args.repetition_penalty
        )
        model = self.run.model
        with self.run.not_training(model), fsdp.gathered(model), cpu_matmul.installed(model):
            if any(map(has_turns, details.values())):
                self.player.play(self.client, own, limit, params)
                # Rewards read a single reply without its stray control tokens, whatever else the step holds.
                for each in (each for each in own if each.turns and not each.is_episode):
                    ((prompt, reply),) = each.turns
                    each.set_reply(self.run.reader.read(prompt, reply.ids, each.row, controls=False), prompt)
            else:  # the tokens stage has made the prompts
                requests = [
                    Request(
                        each.row,
                        limit,
                        prompt=rows[numbers[each.sample]][0].ids.tolist(),
                        seed=(args.seed, step, each.sample),
                        skip_special_tokens=True,
                    )
                    for each in own
                ]
                for each, request, reply in zip(own, requests, self.client.generate(requests, params), strict=True):
                    each.set_reply(reply, request.prompt)
        return gather_object(own)

    def vllm_log_probs(self) -> list[np.ndarray] | None:
        """Gather vLLM's log-probabilities of the latest replies' tokens, if it made them. NaN where it gave none."""
        if not isinstance(self.client, VllmClient):
            return None
        return [np.array(reply, np.float32) for reply in gather_object(self.client.sampled_log_probs)]


def sequences_of(trajectory: Trajectory) -> list[Tokens]:
    """Give each reply as it was drawn, after the very tokens that it was drawn from.

    Turns make one sequence for as long as each prompt continues the last reply. Where the template has rewritten or
    the tokenizer respelt what came before, another begins, and the tree still shares all up to that place.
    """
    found: list[Sequence] = []
    for prompt, reply in trajectory.turns:
        earlier = found.pop().trained if found and prompt[: len(found[-1].ids)] == found[-1].ids else b""
        found.append(Sequence(prompt + reply.ids, earlier.ljust(len(prompt), b"\0") + b"\1" * len(reply.ids)))
    return list(map(Tokens.from_sequence, found))
