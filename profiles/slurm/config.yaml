# snakemake --profile profiles/slurm. Each stage's `resources:` in config/config.yaml override these defaults.
executor: slurm
jobs: 50
default-resources:
  mem_mb: 6000
  runtime: 240
  cpus_per_task: 2

# A job that is interrupted resumes from its last checkpoint. snaketune ends the retries at once for an error that
# would recur, and after three attempts that saved nothing new.
retries: 100
slurm-requeue: true
keep-going: true

# The default, sacct, needs accounting, and never sees a cancelled job end.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 5
seconds-between-status-checks: 5
latency-wait: 60
