"""GaLore and APOLLO, from their own packages."""

import pytest
import stock
import tiny
from transformers import TrainingArguments
from workspaces import model

from snaketune import workflow
from snaketune.build import preflight
from snaketune.importing.low_rank import ALL_BUT_THE_OUTPUT_LAYER
from snaketune.training.optimization import make_optimizer


@pytest.mark.slow
@pytest.mark.parametrize(("optim", "more"), [("galore_adamw", ""), ("apollo_adamw", ""), ("apollo_adamw", ",proj=svd")])
def test_a_run_learns_and_resumes(workspace, at_step, optim, more):
    train = {"optim": optim, "optim_args": f"rank=4{more}", "optim_target_modules": ALL_BUT_THE_OUTPUT_LAYER}
    earlier, later = stock.assert_resumes(workspace, at_step, {}, train=train)
    assert later < earlier


@pytest.mark.parametrize(("optim", "package"), [("apollo_adamw", "apollo_torch"), ("adamw_torch_8bit", "torchao")])
def test_an_optimizers_package_is_asked_for_before_anything_trains(workspace, optim, package):
    plan = workspace.write(models={"m": model({"optim": optim})}) and workflow.plan()
    assert preflight.extra_packages(plan.config, plan.stale) == {package: "models.m.train.optim"}


@pytest.mark.parametrize("optim", ["galore_adamw", "apollo_adamw"])
def test_they_get_the_settings_that_transformers_leaves_out(tmp_path, optim):
    given = {"weight_decay": 0.1, "adam_beta2": 0.9, "adam_epsilon": 1e-5, "optim_target_modules": ["mlp"]}
    groups = make_optimizer(tiny.model(), TrainingArguments(tmp_path, optim=optim, use_cpu=True, **given)).param_groups
    assert [(g["weight_decay"], g["betas"][1], g["eps"]) for g in groups] == [(0, 0.9, 1e-5), (0.1, 0.9, 1e-5)]
    assert len(groups[1]["params"]) == 6
