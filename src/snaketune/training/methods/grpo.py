"""GRPO: samples a group of replies to each prompt, and moves the model towards those that score above their group.

A step trains once on its own replies. The ratio of the new policy to the old is then 1 with a gradient, so the clipping
by `epsilon` never acts. Generation, the reference and training each compute a prompt once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from snaketune.config import refusals
from snaketune.terminal import count
from snaketune.training.method import Batch, Method

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from snaketune.compute.runner import ModelRunner
    from snaketune.config.document import Problem
    from snaketune.config.models import Model
    from snaketune.data.records import Row
    from snaketune.models.hardware import Hardware
    from snaketune.models.resolved import ResolvedModel
    from snaketune.rollouts.trajectory import Trajectory
    from snaketune.tokens.encoding import Encoder
    from snaketune.tokens.order import Schedule
    from snaketune.tokens.row_encoding import EncodedRows, PlacedRows
    from snaketune.tokens.store import TokenRows, Tokens
    from snaketune.training.model_size import ModelSize

BY_REPLY = ("grpo", "sapo", "luspo", "dr_grpo")
"""Losses that are means over a step's replies. The rest are means over its tokens."""
STD_FLOOR = 1e-4
"""Added to a standard deviation before it divides, as in TRL."""


class GRPO(Method):
    settings_class = "trl.GRPOConfig"
    rate_factor = 0.05
    refused = refusals.FIXED_REFERENCE | {
        "max_length": "set `max_prompt_length` and `max_completion_length`.",
        "reward_weights": "give each of the model's `rewards` its `weight`.",
        "num_iterations steps_per_generation generation_batch_size": "each step trains once on its own replies.",
        "top_entropy_quantile *entropy_coef* use_adaptive_entropy entropy_target cast_lm_head_to_fp32": (
            refusals.PLAIN_FORWARD
        ),
        "generation_kwargs cache_implementation *transformers_* ds3_*": (
            "snaketune generates; see `temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty`."
        ),
        "max_tool_calling_iterations": "set the model's `max_turns`, beside `method`.",
        "log_completions_hub_repo": "training uploads nothing; sample replies are in the report.",
        "eval_* num_generations_eval load_best_model_at_end metric_for_best_model": (
            "GRPO has no test loss. Name its rewards as metrics under `evals:`."
        ),
    }
    already_so = {"num_iterations": 1, "eval_strategy": "no"}
    own_fields = {"max_prompt_length": {"kinds": ["int"], "default": None}}  # which TRL has dropped
    choices = {
        "loss_type": "grpo bnpo dr_grpo dapo luspo cispo sapo vespo",
        "scale_rewards": "group batch none",
        "importance_sampling_level": "token sequence",
        "multi_objective_aggregation": "sum_then_normalize normalize_then_sum",
        "vllm_mode": "server colocate",
        "vllm_importance_sampling_mode": "token_truncate token_mask sequence_truncate sequence_mask",
    }
    shapes = ("prompt", "messages", "preference", "labelled")
    length_setting = "max_prompt_length"
    has_rewards = True
    has_reference = True
    legend = "These are prompts. The model trains on its own replies to them."
    looks_ahead = False

    # The config.

    @classmethod
    def check_settings(cls, train: dict[str, Any]) -> Iterator[Problem]:
        no_correction = "set `vllm_importance_sampling_correction: false`"
        if not train.get("use_vllm"):
            for name in (name for name in train if name.startswith("vllm_")):
                yield (name,), "has no effect without `use_vllm: true`. Add that, or remove this."
        elif train.get("vllm_importance_sampling_correction", True):
            for name in ("top_p", "top_k", "min_p", "vllm_structured_outputs_regex"):
                if name in train:
                    yield (name,), f"with vLLM this would bias its correction. Remove it, or {no_correction}."
            by_token = train.get("vllm_importance_sampling_mode", "").startswith("token")
            if train.get("loss_type") == "vespo" and not by_token:
                fix = f"Set `vllm_importance_sampling_mode` to token_truncate or token_mask, or {no_correction}."
                yield ("loss_type",), f"vespo weighs whole replies itself. {fix}"

    @classmethod
    def check_model(cls, spec: Model) -> Iterator[Problem]:
        if spec.reward_sum and "multi_objective_aggregation" in spec.train:
            yield ("reward_sum",), "needs the rewards summed first. Remove `multi_objective_aggregation`."
        if (group := spec.setting("num_generations")) < 2 or spec.batch % group:
            fix = f"should be 2 or more, and divide the {spec.batch} replies of a step (batch size x accumulation)."
            yield ("train", "num_generations"), fix
        elif spec.setting("use_vllm") and spec.rows_per_step % spec.resources.processes:
            yield ("resources", "gpu"), f"with vLLM it must divide the {spec.rows_per_step} prompts of a step."
        if spec.resources.is_sharded and spec.setting("use_vllm"):
            yield ("train", "use_vllm"), "vLLM cannot take its weights from FSDP's shards. Remove this, or use ddp."
        if spec.early_stopping and spec.early_stopping.metric == "loss":
            yield ("early_stopping", "metric"), "GRPO has no loss on held-out rows. Name one of its rewards."
        if spec.tries_rates:
            fix = "Remove it, or compare rates by `matrix` and a release's `best`."
            yield ("train", "learning_rate"), f"`auto` goes by the loss on held-out rows, which GRPO lacks. {fix}"

    # Tokens and memory.

    @classmethod
    def encode(cls, encoder: Encoder, rows: PlacedRows) -> EncodedRows:
        """Encode each row's prompt. The row is kept beside it, for rewards and environments."""
        from snaketune.tokens.encoding import Encoded, Sequence
        from snaketune.tokens.row_encoding import one_by_one

        def prompt(row: Row) -> Encoded:
            ids, cut = encoder.prompt(row, room=0)
            return Encoded([Sequence(ids, bytes(len(ids)))], cut, details=row)

        return one_by_one(rows, prompt)

    @classmethod
    def step_in_words(cls, spec: Model) -> str:
        return f"{count(spec.rows_per_step, 'prompt')} with {spec.setting('num_generations')} replies each"

    @classmethod
    def expected_units(cls, spec: Model, rows: TokenRows, chosen: list[int]) -> list[list[Tokens]]:
        """Take the replies to be as long as they may be, and to share nothing."""
        from snaketune.tokens.store import Tokens

        length = spec.setting("max_completion_length")
        replies = [[number] * length for number in range(spec.setting("num_generations"))]
        return [[Tokens.joined(rows[row][0].ids.tolist(), reply)] for row in chosen for reply in replies]

    @classmethod
    def longest_unit(cls, spec: Model, rows: TokenRows) -> int:
        from snaketune.data.rows import has_turns

        prompt, reply = int(rows.lengths.max()), spec.setting("max_completion_length")
        if any(has_turns(rows.details(row)) for row in (0, len(rows) - 1)):
            # What tools will return is not known, but replies seldom reach their limit.
            prompt = spec.setting("max_prompt_length") or prompt + (spec.max_turns - 1) * reply
        return prompt + reply

    @classmethod
    def heaviest_step(cls, schedule: Schedule) -> None:
        return None

    @classmethod
    def extra_bytes(
        cls, resolved: ResolvedModel, size: ModelSize, longest: int, hardware: Hardware, shards: int
    ) -> float:
        """Estimate the KV cache, the whole weights that generate, the reference, and the judges that run here."""
        from snaketune.models import shapes
        from snaketune.training.model_size import measure_frozen

        spec, itemsize, on_cpu = resolved.spec, hardware.dtype.itemsize, hardware.device.type == "cpu"
        # On a GPU the cache takes what is free between two steps, and is gone before the passes begin.
        cache = shapes.cached_values(size.config) * itemsize * longest * spec.batch
        total: float = min(cache, shapes.CPU_CACHE_BYTES) if on_cpu else 0
        if spec.setting("beta"):
            total += (4 * size.trainable if size.has_adapter else itemsize * size.parameters) / shards
        if shards > 1:
            total += size.frozen_bytes(itemsize, resolved.quantized)
        for judge in resolved.local_judges:
            total += measure_frozen(judge).frozen_bytes(4 if on_cpu else 2, judge.quantized)
        return total

    # Training.

    def prepare(self, as_it_started: Callable[[], ModelRunner]) -> None:
        from accelerate.utils import set_seed

        from snaketune.training.reference import ReferenceModel
        from snaketune.training.rewards import Rewards
        from snaketune.training.sampling import GroupSampler

        self.temperature = self.args.temperature
        self.sampler = GroupSampler(self.run)
        self.rewards = Rewards(self.run.trainee.resolved, self.run.held)
        self.reference = ReferenceModel(self.run, as_it_started) if self.args.beta else None
        self.completions: dict[str, list[Any]] = {}
        """The latest step's, for `log_completions`."""
        set_seed(self.args.seed, device_specific=True)  # as in TRL, each rank has its own dropout

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        import numpy as np

        from snaketune.training.per_sequence import padded
        from snaketune.training.sampling import sequences_of

        run, args, size = self.run, self.args, self.args.num_generations
        trajectories = self.sampler.sample(rows, chosen)
        by_vllm = self.sampler.vllm_log_probs()
        table = self.rewards.table(trajectories, self.sampler.own_part(len(trajectories)), run.history, run.state)
        advantages, differ = self._advantages(table)
        self._note_step(trajectories, table, advantages)

        lengths = np.array([len(each.completion.ids) for each in trajectories])
        if args.mask_truncated_completions:
            lengths *= [each.completion.stopped for each in trajectories]
        teaches = (advantages != 0) & (lengths > 0) & differ.repeat(size)
        self.rewards.record(run.history, trajectories, table, ~teaches.reshape(-1, size).any(1), run.schedule.steps)
        # A reply with no advantage has a gradient only through the KL term.
        kept = np.flatnonzero(lengths > 0 if self.reference else teaches)
        units = [sequences_of(trajectories[index]) for index in kept]
        if self.reference:
            scores = iter(self.reference.log_probs([each for unit in units for each in unit], self.temperature))
            by_reference = [np.concatenate([next(scores) for _ in unit]) for unit in units]
        tokens = {"dr_grpo": args.max_completion_length, "luspo": 1}.get(args.loss_type, lengths.clip(1))
        divisors = np.full(len(lengths), tokens * len(lengths) if args.loss_type in BY_REPLY else lengths.sum(), "f")

        def loss(members: list[int], flat: Tensor) -> Tensor:
            taken, counts = kept[members], lengths[kept[members]].tolist()
            log_probs, real = padded(flat, counts)
            advantage, divisor = (run.tensor(each[taken, None]) for each in (advantages, divisors))
            sampled = padded(run.tensor(np.concatenate([by_vllm[n] for n in taken])), counts)[0] if by_vllm else None
            losses = self._token_losses(log_probs, real, advantage, sampled)
            if self.reference:
                first = padded(run.tensor(np.concatenate([by_reference[n] for n in members])), counts)[0]
                kl = self._kl(log_probs, first)
                run.note(sum(counts), {"kl": kl * real})
                losses = losses + args.beta * kl
            return (losses * real / divisor).sum()

        return Batch(units, loss)

    def _advantages(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give each reply's advantage, and for each group whether its rewards differ at all.

        The table has a row for each reply, a column for each reward, and last their sum. A NaN counts in no mean and
        no deviation, and a reply with nothing else has no advantage.
        """
        import numpy as np

        groups = np.ma.masked_invalid(table.reshape(-1, self.args.num_generations, table.shape[1]))
        totals = groups[..., -1]
        if self.args.multi_objective_aggregation == "sum_then_normalize":
            counted = groups[..., -1:]
            advantages = totals - totals.mean(1, keepdims=True)
            deviation = totals.std(None if self.args.scale_rewards == "batch" else 1, ddof=1, keepdims=True)
            if self.args.scale_rewards != "none":
                advantages = advantages / (deviation + STD_FLOOR)
        else:
            counted, parts = groups, groups[..., :-1]
            parts = (parts - parts.mean(1, keepdims=True)) / (parts.std(1, ddof=1, keepdims=True) + STD_FLOOR)
            weights = [reward.weight for reward in self.run.spec.rewards]
            totals = np.ma.array(parts.filled(0) @ weights, mask=totals.mask)
            deviation = totals.std(ddof=1, keepdims=True)
            advantages = (totals - totals.mean()) / (deviation + STD_FLOOR)
        self.run.train_means.add("frac_reward_zero_std", float(np.isclose(deviation.filled(1), 0).mean()), 1)
        # Equal rewards can leave advantages of rounding error, which are no signal.
        differ = (counted.max(1) > counted.min(1)).filled(False).any(1)
        return advantages.filled(0).astype(np.float32).ravel(), differ

    def _token_losses(self, log_probs: Tensor, real: Tensor, advantage: Tensor, sampled: Tensor | None) -> Tensor:
        """Give the loss by `loss_type`, with a row for each reply. `sampled` holds vLLM's log-probabilities."""
        import torch
        import trl

        args, old = self.args, log_probs.detach()
        change, weight = log_probs - old, self._vllm_correction(old, real, sampled)
        if args.importance_sampling_level == "sequence":
            change = change.sum(1, keepdim=True) / real.sum(1, keepdim=True)
        if args.loss_type == "cispo":
            gain = advantage * log_probs * min(1, args.epsilon if args.epsilon_high is None else args.epsilon_high)
        elif args.loss_type == "sapo":
            heat = torch.where(advantage > 0, args.sapo_temperature_pos, args.sapo_temperature_neg)
            gain = advantage * (heat * change.expm1()).sigmoid() * 4 / heat
        elif args.loss_type == "vespo":
            shape = args.vespo_k_pos, args.vespo_lambda_pos, args.vespo_k_neg, args.vespo_lambda_neg
            counted, gain = real * (weight > 0), advantage * log_probs
            weight = counted * trl.GRPOTrainer.get_gamma_weights(advantage, 0 * old, counted, weight, *shape)
        else:
            gain = advantage * change.exp()
            gain = gain if args.delta is None else gain.minimum(advantage * change.exp().clamp(max=args.delta))
        if (threshold := args.off_policy_mask_threshold) is not None:
            drawn = old if sampled is None else sampled
            gain = gain * trl.GRPOTrainer.get_off_policy_mask(advantage, old, drawn, real, threshold)
        return -gain * weight

    def _vllm_correction(self, old: Tensor, real: Tensor, sampled: Tensor | None) -> Tensor:
        """Say how much likelier the model finds a token, or a whole reply, than vLLM did, where vLLM gave a number."""
        if sampled is None or not self.args.vllm_importance_sampling_correction:
            return old.new_ones(old.shape)
        gap, mode = (real * (old - sampled)).nan_to_num(), self.args.vllm_importance_sampling_mode
        ratio = (gap.sum(1, keepdim=True) if mode.startswith("sequence") else gap).exp()
        least, most = self.args.vllm_importance_sampling_clip_min, self.args.vllm_importance_sampling_clip_max
        bounded = ratio.clamp(least or 0, math.inf if most is None else most)
        return bounded if mode.endswith("truncate") else bounded * (bounded == ratio)

    def _kl(self, log_probs: Tensor, reference: Tensor) -> Tensor:
        """Estimate the KL divergence from one sample, in a way that is never negative."""
        gap = reference - log_probs
        return (gap.expm1() - gap) * ((log_probs - log_probs.detach()).exp() if self.args.use_bias_correction_kl else 1)

    # Logs, under TRL's names.

    def _note_step(self, trajectories: list[Trajectory], table: np.ndarray, advantages: np.ndarray) -> None:
        import numpy as np
        from accelerate.utils import gather_object

        run, replies = self.run, [each.completion for each in trajectories]
        lengths = [len(reply.ids) for reply in replies]
        ended = [len(reply.ids) for reply in replies if reply.stopped]
        run.state.num_input_tokens_seen += sum(lengths) + sum(reply.prompt_tokens for reply in replies)
        figures = {"completions/clipped_ratio": 1 - len(ended) / len(replies)}
        for kind, some in (("length", lengths), ("terminated_length", ended or [0])):
            spread = {"mean": sum(some) / len(some), "min": min(some), "max": max(some)}
            figures |= {f"completions/{name}_{kind}": value for name, value in spread.items()}
        columns = dict(zip(self._columns, table.T, strict=True))
        names = {name: (f"rewards/{name}/mean", f"rewards/{name}/std") for name in columns}
        for name, (mean, deviation) in (*names.items(), ("sum", ("reward", "reward_std"))):
            known = columns[name][~np.isnan(columns[name])]
            figures |= {mean: known.mean()} if len(known) else {}
            figures |= {deviation: known.std(ddof=1)} if len(known) > 1 else {}
        for name, figure in figures.items():
            run.train_means.add(name, float(figure), 1)

        extras: dict[str, list[Any]] = {}
        for call, name, value in self.rewards.scorer.logged:
            if call == "log_metric":
                run.train_means.add(name, float(value), 1)
            else:
                extras.setdefault(name, []).extend(value)
        self.rewards.scorer.logged.clear()
        if self.args.log_completions:
            of_all_ranks: dict[str, list[Any]] = {}
            for name, values in gather_object(list(extras.items())):
                of_all_ranks.setdefault(name, []).extend(values)
            self.completions = {
                "prompt": [each.prompt for each in trajectories],
                "completion": [each.response for each in trajectories],
                **{name: column.tolist() for name, column in columns.items()},
                # A reward that was not called for some replies leaves a column whose rows cannot be told.
                **{name: values for name, values in of_all_ranks.items() if len(values) == len(replies)},
                "advantage": advantages.tolist(),
            }

    @property
    def _columns(self) -> list[str]:
        """The names of the columns in the table of rewards."""
        return [*(reward.name for reward in self.run.spec.rewards), "sum"]

    def on_log(self) -> dict[str, float]:
        if self.completions and self.run.is_main_process:
            from snaketune.training import completions_log

            completions_log.write(self.run, self.completions, self._columns)
        return {"num_tokens": self.run.state.num_input_tokens_seen}


METHOD = GRPO
