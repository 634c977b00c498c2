"""Distillation: at each trained token, the student learns the teacher's whole distribution. Both read the same tree."""

from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import gather_object
from trl.trainer.utils import disable_dropout_in_model

from snaketune.compute import divergence, forward, suitability
from snaketune.inference import frozen_model
from snaketune.models import loading
from snaketune.terminal import say
from snaketune.tokens import tree as trees
from snaketune.training import passes, teachers
from snaketune.training.methods import sft


class Trainer(sft.Trainer):
    """SFT's steps, in which the divergence takes the place of a token's negative log-probability."""

    def start_trl(self, model: Any, settings: Any, tokenizer: Any) -> None:
        super().start_trl(model, settings, tokenizer)
        self.aux_loss_enabled, self.temperature = False, self.spec.setting("temperature")
        if settings.disable_dropout:
            disable_dropout_in_model(model)
        teacher = self.trainee.resolved.teacher
        assert teacher
        teachers.require_same_vocabulary(self.trainee.resolved, teacher)
        say(f"loading the teacher, {teacher.name}")
        weights = loading.trained_weights(teacher) if teacher.spec.data else loading.base_weights(teacher)
        self.teacher = frozen_model.load(weights, self.hardware).requires_grad_(False)
        self.teachers_rules = forward.rules_for(loading.causal_model(self.teacher).config)
        shares = self.spec.share_prefixes and suitability.shares_prefixes(self.teacher, self.schedule.sequences_of(0))
        self.may_share = all(gather_object([shares]))

    @property
    def _rules(self) -> trees.Rules:
        own = super()._rules
        return replace(own, padded=own.padded or self.teachers_rules.padded)

    def _scores(self, model: Any, each: passes.Pass) -> forward.ForwardOutput:
        tree = each.tree if self._rules.long_above == self.teachers_rules.long_above else None
        with self.hardware.autocast(cache=False):
            taught = forward.logits_of(self.teacher, each.sequences, self.may_share, self.temperature, tree)

        def closeness(logits: Any) -> torch.Tensor:
            return -divergence.between(logits, taught, self.args.beta)

        return forward.log_probs(model, each.sequences, self.share, False, self.temperature, each.tree, closeness)

    def test_loss(self) -> float:
        """Ranks divide the passes, unless they hold shards."""
        batch, ranks = self.batch(self.test, list(range(len(self.test)))), 1 if self.sharded else self.args.world_size
        cut = passes.Cutter(batch.units, self.share, self._rules)
        mine = cut.among(ranks, self.pass_size)[0][self.args.process_index % ranks]
        with self.not_training(self.model):
            parts = [batch.loss(members, self._scores(self.model, cut.made(members)).log_probs) for members in mine]
        total = sum(map(float, parts))
        return sum(gather_object([total])) if ranks > 1 else total
