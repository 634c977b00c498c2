"""Distillation: at each trained token, the student learns the teacher's whole distribution. Both read the same tree."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from snaketune.config import refusals
from snaketune.terminal import say
from snaketune.training.methods.sft import SFT

if TYPE_CHECKING:
    import torch

    from snaketune.compute.forward import ForwardOutput
    from snaketune.compute.head import Logits
    from snaketune.config.document import Problem
    from snaketune.tokens.tree import Rules
    from snaketune.training.context import RunContext
    from snaketune.training.passes import Pass


class Distillation(SFT):
    """SFT's steps, in which the divergence takes the place of a token's negative log-probability."""

    settings_class = "trl.experimental.gkd.GKDConfig"
    refused = refusals.WHOLE_ROWS | {
        "lmbda seq_kd max_new_tokens top_p top_k min_p repetition_penalty generation_kwargs use_vllm vllm_*": (
            "distill learns on the rows' own replies, and samples none. For the student's or the teacher's replies, "
            "train on a `generate` dataset."
        ),
        "teacher_*": "name a model of this config in `teacher`, beside `method`.",
        "loss_type": "`beta` chooses the divergence: 0 is forward KL, 1 reverse KL, and between them Jensen-Shannon.",
        "router_aux_loss_coef": "as in TRL, distillation has no balance loss.",
    }
    already_so = {"lmbda": 0, "seq_kd": False}
    # GKDConfig's temperature is for sampling. Here it softens both distributions, as DistillationConfig's does.
    defaults = {"temperature": 1.0}
    shape_fixes = {}
    has_teacher = True
    takes_images = False

    @classmethod
    def check_settings(cls, train: dict[str, Any]) -> Iterator[Problem]:
        if train.get("beta", 0) > 1:
            yield ("beta",), f"should be from 0 (forward KL) to 1 (reverse KL), not {train['beta']}."

    def __init__(self, run: RunContext) -> None:
        from accelerate.utils import gather_object

        from snaketune.compute import batching, self_check
        from snaketune.inference import frozen_model
        from snaketune.models import loading
        from snaketune.training import teachers

        super().__init__(run)
        student, self.temperature = run.trainee.resolved, self.args.temperature
        teacher = student.teacher
        assert teacher
        teachers.require_same_vocabulary(student, teacher)
        say(f"loading the teacher, {teacher.name}")
        weights = loading.trained_weights(teacher) if teacher.spec.data else loading.base_weights(teacher)
        self.teacher = frozen_model.load(weights, run.hardware)
        self.teacher.model.requires_grad_(False)
        self.teachers_rules = batching.rules_for(self.teacher.model.config)
        if student.spec.share_prefixes:
            self_check.enable_fast_paths(self.teacher, run.schedule.sequences_of(0))
        self.may_share = self.teacher.shares_prefixes = all(gather_object([self.teacher.shares_prefixes]))

    def router_aux_loss_coef(self, text_config: Any) -> float:
        return 0.0

    @property
    def tree_rules(self) -> Rules:
        own = super().tree_rules
        return replace(own, padded=own.padded or self.teachers_rules.padded)

    def forward(self, model: torch.nn.Module, part: Pass) -> ForwardOutput:
        from snaketune.compute import divergence, forward

        tree = part.tree if self.tree_rules.long_above == self.teachers_rules.long_above else None
        with self.run.hardware.autocast(cache=False):
            taught = forward.logits_of(self.teacher, part.sequences, self.temperature, tree)

        def closeness(logits: Logits, _: torch.Tensor) -> torch.Tensor:
            return -divergence.between(logits, taught, self.args.beta)

        return forward.log_probs(self.run.runner, part.sequences, False, self.temperature, part.tree, closeness, model)

    def test_loss(self, batches: list[list[int]]) -> float:
        """Measure the mean divergence at the held-out tokens."""
        from accelerate.utils import gather_object

        from snaketune.training.passes import Cutter

        run = self.run
        batch = self.batch(run.test, [row for rows in batches for row in rows])
        cut = Cutter(batch.units, run.runner.shares_prefixes, self.tree_rules)
        mine = cut.among(run.copies, run.pass_size)[0][self.args.process_index % run.copies]
        with run.not_training(run.model):
            parts = [batch.loss(members, self.forward(run.model, cut.made(members)).log_probs) for members in mine]
        total = sum(map(float, parts))
        return sum(gather_object([total])) if run.copies > 1 else total


METHOD = Distillation
