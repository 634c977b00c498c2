"""An agent's next action: rows for a model that proposes it, and for one that verifies a proposal."""

from snaketune.data.builders import Builder
from snaketune.scoring.metric import Metric
from snaketune.tasks.actions.proposals import CONVERSATION, next_action
from snaketune.tasks.actions.verdicts import false_accepts, verifier

BUILDERS = {
    "next_action": Builder(next_action, takes_shaped_rows=True, group_by=CONVERSATION),
    "verifier": Builder(
        verifier, takes_shaped_rows=True, unshaped_with="proposal", reads_ahead=True, group_by=CONVERSATION
    ),
}
METRICS = {"false_accepts": Metric(false_accepts, needs="label", lower_is_better=True, trivially_met=True)}
