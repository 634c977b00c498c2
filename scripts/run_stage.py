"""Runs one stage of the plan that the Snakemake run froze at its start."""

import sys

from snaketune.workflow import job

job.for_snakemake(sys.argv[1])
