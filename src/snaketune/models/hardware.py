"""Chooses the device and the precision from what the machine has."""

import os
import subprocess
from dataclasses import dataclass

import numpy as np
import psutil
import torch

from snaketune.errors import UserError


@dataclass(frozen=True)
class Hardware:
    """The device that a process computes on, and its precision."""

    device: torch.device
    dtype: torch.dtype
    """Of matrix products. Weights that train are always fp32."""
    name: str
    memory: int

    def autocast(self, enabled: bool = True, cache: bool = True) -> torch.autocast:
        """Return the context for products in this precision. `cache` keeps each weight's cast copy until it ends."""
        half = None if self.dtype == torch.float32 else self.dtype
        return torch.autocast(self.device.type, half, enabled=enabled and half is not None, cache_enabled=cache)

    def __str__(self) -> str:
        precision = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self.dtype]
        return f"{self.name} in {precision}"


def detect(bf16: bool = True, fp16: bool = False) -> Hardware:
    """Choose the device, with bf16 or fp16 where it is wanted and native. Emulated, either is slower than fp32."""
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        gpu = torch.cuda.get_device_properties(device)
        # cuDNN plans anew for each shape, at 40 ms or more, and rows of text seldom have the same shape twice.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if fp16 or (bf16 and not torch.cuda.is_bf16_supported(including_emulation=False)):
            dtype = torch.float16
        else:
            dtype = torch.bfloat16 if bf16 else torch.float32
        return Hardware(device, dtype, gpu.name, gpu.total_memory)
    given = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip() not in ("", "-1")
    if given and (problem := unusable_gpu()):
        raise UserError(problem)
    native = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_tile"))
    dtype = torch.bfloat16 if bf16 and not fp16 and native else torch.float32
    name = f"the CPU (no GPU; threads: {torch.get_num_threads()})"
    return Hardware(torch.device("cpu"), dtype, name, psutil.virtual_memory().total)


def driver() -> str | None:
    """Return the NVIDIA driver's version, or what `nvidia-smi` says in its place. None without that program."""
    try:
        asked = subprocess.run(
            ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"], capture_output=True, text=True
        )
    except OSError:
        return None
    return next(iter((asked.stdout + asked.stderr).strip().splitlines()), "unknown")


def unusable_gpu() -> str | None:
    """Say why torch can use no GPU though there is a driver, and how to mend that. None if it is not so."""
    if torch.cuda.is_available() or (version := driver()) is None:
        return None
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} is built without CUDA. Install a CUDA build of it"
    else:
        cause = (
            f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, and cannot start it. "
            "Update the driver, or install the build of torch for the CUDA version that `nvidia-smi` shows"
        )
    return f"this machine has an NVIDIA driver ({version}), but {cause}. To use the CPU, set `resources: {{gpu: 0}}`."


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to the device, without waiting for work that is queued there."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def product_dtype(like: torch.Tensor) -> torch.dtype:
    """Return the dtype of a matrix product with this tensor, under the current autocast."""
    kind = like.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else like.dtype


def free_bytes(gpu: torch.device) -> int:
    """Return the GPU's free memory, counting what PyTorch's allocator keeps from a training step."""
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def is_out_of_memory(error: BaseException) -> bool:
    worded = any(words in str(error) for words in ("t allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or worded


def for_evaluation() -> Hardware:
    """Choose bf16 or fp16 on a GPU, and fp32 on a CPU, where scores then do not depend on how rows are batched."""
    return detect(bf16=torch.cuda.is_available())
