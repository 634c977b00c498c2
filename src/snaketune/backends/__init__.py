"""The services that a run can use: DVC, SLURM and Hugging Face Jobs."""
