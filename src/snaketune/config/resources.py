"""What a stage asks of the machine or the cluster. None of it is part of a stage's key."""

import os
import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from snaketune.config.section import Count, Positive, Section, reject
from snaketune.errors import UserError

MINUTES = {"m": 1, "h": 60, "d": 1440}
CLUSTER_NAME = r"^[A-Za-z0-9_.,-]+$"


class Resources(Section):
    cpus: Positive | None = None
    """CPU cores. Without it a local job uses them all, and a cluster job asks for the profile's default."""
    mem_mb: Positive | None = None
    """Main memory to ask of a cluster."""
    runtime: Positive | None = None
    """Time to ask of a cluster: minutes, or `90m`, `4h`, `2d`."""
    partition: str | None = Field(default=None, pattern=CLUSTER_NAME)
    """SLURM partition."""
    account: str | None = Field(default=None, pattern=CLUSTER_NAME)
    """SLURM account."""

    @field_validator("runtime", mode="before")
    @classmethod
    def _minutes(cls, value: Any) -> Any:
        match = re.fullmatch(r"(\d{1,9}) ?([mhd])", value) if isinstance(value, str) else None
        return int(match[1]) * MINUTES[match[2]] if match else value


class GpuResources(Resources):
    gpu: Count = 1
    """GPUs. 0 keeps the job on the CPU. With no GPU present, this many CPU processes."""
    gpu_model: str | None = Field(default=None, pattern=CLUSTER_NAME)
    """The GPU type that SLURM should give, such as `a100`."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """How several GPUs share a training job: a copy of the model each, or a shard each."""
    nodes: Positive = 1
    """Machines of a SLURM cluster that train together. `gpu`, `cpus` and `mem_mb` are then those of each."""

    @model_validator(mode="after")
    def _a_gpu_on_each_node(self) -> Self:
        if self.nodes > 1 and not self.gpu:
            reject([(("nodes",), "each node runs a process for each of its GPUs. Set `gpu` to 1 or more.")])
        return self

    @property
    def processes(self) -> int:
        return max(1, self.gpu) * self.nodes

    @property
    def is_sharded(self) -> bool:
        return self.strategy == "fsdp" and self.processes > 1

    def require_cluster(self, at: str) -> None:
        """Raise if it has several nodes, and this process is in no SLURM job that could give them."""
        if self.nodes > 1 and "SLURM_JOB_ID" not in os.environ:
            raise UserError(
                f"{at}.resources.nodes: {self.nodes} nodes need SLURM. Run `snakemake --profile profiles/slurm`, or "
                "remove this to train on this machine. A checkpoint resumes either way."
            )
