"""Runs one stage of the plan that the Snakemake run froze at its start: as a fork of the run's server, or here."""

import os
import sys

from snaketune.system import forking

if engine := os.environ.get(forking.ENGINE):
    forking.attach(int(engine), ["snakemake", sys.argv[1]])

from snaketune.workflow import job  # noqa: E402 - a fork has it already

job.for_snakemake(sys.argv[1])
