"""GRPO, by TRL's advantages. Generation, the reference and training each compute a prompt once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOTrainer

from snaketune.compute import fast_paths, forward, fused
from snaketune.compute.cpu import cpu_matmul
from snaketune.data.rows import before_last_reply, has_turns, reference_reply
from snaketune.inference.local import LocalClient
from snaketune.inference.request import Request, SamplingParams
from snaketune.inference.torch_model import TorchModel
from snaketune.models import loading
from snaketune.rollouts.player import Player, Rollout
from snaketune.scoring.metric import Prediction
from snaketune.tokens import added
from snaketune.tokens.encoding import Encoder, Sequence
from snaketune.tokens.prepare import context_length
from snaketune.tokens.replies import Reader
from snaketune.tokens.store import TokenRows, Tokens
from snaketune.training import policy_loss, start, vllm_weights
from snaketune.training.loop import Batch, TrainLoop, padded
from snaketune.training.rewarding import Rewards

FIRST_ADAPTER = "first_adapter.pt"
BY_REPLY = ("grpo", "sapo", "luspo", "dr_grpo")
"""Losses that are means over a step's replies. The rest are means over its tokens."""


class Trainer(TrainLoop, GRPOTrainer):
    looks_ahead = False

    def start_trl(self, model: Any, settings: Any, tokenizer: Any) -> None:
        weights = [reward.weight for reward in self.spec.rewards]
        # The last column of the rewards is their sum, which TRL takes as it is if it was rounded or clamped.
        settings.reward_weights = [0.0] * len(weights) + [1.0] if self.spec.reward_sum else [*weights, 0.0]
        settings.steps_per_generation, settings.generation_batch_size = 1, self.spec.batch
        # Without a KL term TRL makes no reference of its own, which after a resume would be the checkpoint.
        self.kl_weight, settings.beta = settings.beta, 0.0
        nothing, unused = Dataset.from_dict({"prompt": [""]}), [list] * len(settings.reward_weights)
        if settings.use_vllm:
            vllm_weights.require_rows(self.trainee.name, model, self.trainee.start)
        GRPOTrainer.__init__(self, model, unused, settings, train_dataset=nothing, processing_class=tokenizer)
        if hasattr(self, "vllm_generation"):
            vllm_weights.install(self.vllm_generation)
        encoder = Encoder(tokenizer, self.max_length, reserved=added.reserved_by(self.trainee.start.folder))
        self.reader = Reader(encoder, self.trainee.stops)
        self.rollouts: list[Rollout] = []
        """The step's, if any of its rows has turns."""
        settings.beta, self.eos_token_ids = self.kl_weight, self.reader.stops
        self.reward_func_names = [*(reward.name for reward in self.spec.rewards), "sum"]

    def prepare(self, as_it_started: Callable[[], Any]) -> None:
        self.rewards = Rewards(self.trainee.resolved, self.held)
        self.player = self.held.enter_context(Player(f"models.{self.trainee.name}", self.spec, training=True))
        if self.kl_weight and self.trainee.adapts:
            self.first_adapter = self._first_adapter(as_it_started)
        elif self.kl_weight:
            self.first_model = loading.load(self.trainee.start, self.hardware, self.hardware.dtype)
            if fused.NAME not in fast_paths.dropped and self.spec.share_prefixes:
                fused.install(self.first_model)
            if self.share:
                forward.enable_trees(self.first_model)

    def _first_adapter(self, as_it_started: Callable[[], Any]) -> list[torch.Tensor]:
        """It is kept beside the checkpoints, or a resumed run would need room for a second base."""
        file = self.work / FIRST_ADAPTER
        if file.exists():
            return torch.load(file, map_location=self.hardware.device)
        weights = [weight.detach().clone() for weight in start.trainable(as_it_started()).values()]
        if self.accelerator.is_main_process:
            torch.save(weights, draft := file.with_suffix(".draft"))
            draft.replace(file)
        return weights

    @contextmanager
    def _reference(self) -> Iterator[Any]:
        """The starting model. For an adapter that is the model itself, with the adapter's first values put in."""
        if not self.trainee.adapts:
            yield self.first_model
            return
        self._exchange_adapters()
        yield self.model
        self._exchange_adapters()

    def _exchange_adapters(self) -> None:
        for weight, other in zip(start.trainable(self.model).values(), self.first_adapter, strict=True):
            weight.data, other.data = other.data, weight.data
        if self.buffers:
            self.buffers.refresh()

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        size = self.num_generations
        self.prompts = [rows[row][0].ids.tolist() for row in chosen for _ in range(size)]
        details = [(rows.details(row), rows.place(row)) for row in chosen]
        self.replies = [
            Prediction(row, reference_reply(row), place=place) for row, place in details for _ in range(size)
        ]
        made, advantages = self._generated()
        lengths = made["completion_mask"].sum(1).cpu().numpy()
        for index, rollout in enumerate(self.rollouts):
            lengths[index] *= bool(rollout.turns) and (rollout.answer.stopped or not self.mask_truncated_completions)
        teaches = (np.abs(advantages) > 0) & (lengths > 0) & self._differ().repeat(size)
        self.rewards.record(
            self.history, self.replies, self.table, ~teaches.reshape(-1, size).any(1), self.schedule.steps
        )
        # A reply with no advantage has a gradient only through the KL term.
        kept = np.flatnonzero(lengths > 0 if self.kl_weight else teaches)
        units = [self._sequences(index) for index in kept.tolist()]
        if self.kl_weight:
            with self._reference() as model:
                scores = iter(self.scores_of(model, [sequence for unit in units for sequence in unit]))
            reference = [np.concatenate([next(scores) for _ in unit]) for unit in units]
        tokens = {"dr_grpo": self.max_completion_length, "luspo": 1}.get(self.loss_type, lengths.clip(1))
        divisors = np.full(len(lengths), tokens * len(lengths) if self.loss_type in BY_REPLY else lengths.sum(), "f")

        def loss(members: list[int], flat: torch.Tensor) -> torch.Tensor:
            taken, counts = kept[members], lengths[kept[members]].tolist()
            log_probs, real = padded(flat, counts)
            advantage, divisor = (forward.on(self.model, each[taken, None]) for each in (advantages, divisors))
            sampled = made.get("sampling_per_token_logps")
            if sampled is not None:
                sampled = sampled[forward.on(self.model, taken), : max(counts)]
            losses = policy_loss.of_tokens(self.args, log_probs, real, advantage, sampled)
            if self.kl_weight:
                first = padded(forward.on(self.model, np.concatenate([reference[n] for n in members])), counts)[0]
                kl = policy_loss.kl(self.args, log_probs, first)
                self.note(sum(counts), {"kl": kl * real})
                losses = losses + self.kl_weight * kl
            return (losses * real / divisor).sum()

        return Batch(units, loss)

    def _sequences(self, index: int) -> list[Tokens]:
        """Each reply as it was drawn, after the very tokens that it was drawn from.

        Turns make one sequence for as long as each prompt continues the last reply. Where the template has rewritten or
        the tokenizer respelt what came before, another begins, and the tree still shares all up to that place.
        """
        if not self.rollouts:
            return [Tokens.joined(self.prompts[index], self.replies[index].ids)]
        found: list[Sequence] = []
        for prompt, answer in self.rollouts[index].turns:
            earlier = found.pop().trained if found and prompt[: len(found[-1].ids)] == found[-1].ids else b""
            found.append(Sequence(prompt + answer.ids, earlier.ljust(len(prompt), b"\0") + b"\1" * len(answer.ids)))
        return list(map(Tokens.of, found))

    def _generated(self) -> tuple[dict[str, Any], np.ndarray]:
        """TRL's batch and advantages, of the whole step. Every rank gives it all the prompts, however they divide."""
        seen, self.processing_class = self.state.num_input_tokens_seen, self._tokenizer
        made = self._generate_and_score_completions([{"prompt": before_last_reply(r.row)} for r in self.replies])
        self.processing_class = None
        # TRL counts every rank's copy of the tokens, and hands each rank its own slice of the advantages.
        self.state.num_input_tokens_seen = seen + (self.state.num_input_tokens_seen - seen) // self.args.world_size
        self._metrics["train"]["num_tokens"] = [self.state.num_input_tokens_seen]
        return made, np.array(gather_object(made["advantages"].tolist()), np.float32)

    def _differ(self) -> np.ndarray:
        """For each group. Equal rewards can leave advantages of rounding error, which are no signal."""
        counted = self.table[:, -1:] if self.multi_objective_aggregation == "sum_then_normalize" else self.table
        groups = counted.reshape(-1, self.num_generations, counted.shape[1])
        return (np.fmax.reduce(groups, axis=1) > np.fmin.reduce(groups, axis=1)).any(axis=1)

    @property
    def _mine(self) -> slice:
        """This rank's replies to generate and to score: whole groups."""
        groups, ranks, rank = len(self.prompts) // self.num_generations, self.args.world_size, self.args.process_index
        return slice(*(-(-groups * edge // ranks) * self.num_generations for edge in (rank, rank + 1)))

    def _tokenize_prompts(self, prompts: Any) -> tuple[list[list[int]], None, dict[str, Any]]:
        return self.prompts, None, {}

    def _generate_single_turn(self, prompts: list[list[int]], *arguments: Any) -> tuple[list[list[int]], Any, None]:
        own, scores, self.rollouts = prompts[self._mine], None, []
        if any(has_turns(reply.row) for reply in self.replies):
            self.rollouts = gather_object(self._played())
            return [each.answer.ids or self.eos_token_ids[:1] for each in self.rollouts], None, None
        if self.use_vllm:
            replies, scores, _ = GRPOTrainer._generate_single_turn(self, own, *arguments)
        else:
            seeds = [(self.args.seed, self.state.global_step, number) for number in range(len(prompts))[self._mine]]
            requests = [
                Request({}, self.max_completion_length, prompt=prompt, seed=seed)
                for prompt, seed in zip(own, seeds, strict=True)
            ]
            with self.not_training(self.model), cpu_matmul.installed(self.model):
                made = TorchModel(self.model, self.share).generate(
                    requests, self._sampling_params(), self.eos_token_ids
                )
            replies = [each.ids for each in made]
        return gather_object(replies), scores and gather_object(scores), None

    def _sampling_params(self) -> SamplingParams:
        args, seed = self.args, self.args.seed * 2**20 + self.state.global_step
        return SamplingParams(
            args.temperature, args.top_p, seed, args.top_k or 0, args.min_p or 0, args.repetition_penalty
        )

    def _played(self) -> list[Rollout]:
        rollouts = [Rollout(each.place, each.row, number) for number, each in enumerate(self.replies)][self._mine]
        context = context_length(self.trainee.start.folder) or 2**31
        client = LocalClient(TorchModel(self.model, self.share), self.reader, context, quiet=True)
        with self.not_training(self.model), cpu_matmul.installed(self.model):
            self.player.play(client, rollouts, self.max_completion_length, self._sampling_params())
        return rollouts

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, replies: list[list[int]]) -> torch.Tensor:
        for index, (reply, prompt, ids) in enumerate(zip(self.replies, self.prompts, replies, strict=True)):
            if self.rollouts and self.rollouts[index].played:
                self.rollouts[index].fill(reply)
            else:
                reply.take(self.reader.read(prompt, ids, reply.row, controls=False))
        self.table = self.rewards.of(self.replies, self._mine, self.history, self.state)
        for scorer in self.rewards.scorers.values():
            for call, name, value in scorer.logged:
                (self._log_metric if call == "log_metric" else self._log_completion_extra)(name, value)
            scorer.logged.clear()
        return torch.tensor(self.table, dtype=torch.float32, device=self.hardware.device)
