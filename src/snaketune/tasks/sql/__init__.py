"""Text to SQL: questions in Spider's layout, scored by running the query."""

from snaketune.data.builders import Builder
from snaketune.scoring.metric import Metric
from snaketune.tasks.sql.agent import SqlAgent
from snaketune.tasks.sql.execution import sql_execution
from snaketune.tasks.sql.questions import text2sql

BUILDERS = {"text2sql": Builder(text2sql)}
ENVIRONMENTS = {"sql_agent": SqlAgent}
METRICS = {"sql_execution": Metric(sql_execution, version=2)}
