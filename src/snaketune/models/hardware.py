"""Chooses the device and the precision from what the machine has."""

import os
from dataclasses import dataclass
from typing import Any

import psutil
import torch


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    """Of matrix products. Weights that train are always fp32."""
    name: str
    memory: int

    def autocast(self, enabled: bool = True, cache: bool = True) -> Any:
        half = None if self.dtype == torch.float32 else self.dtype
        return torch.autocast(self.device.type, half, enabled=enabled and half is not None, cache_enabled=cache)

    def __str__(self) -> str:
        precision = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self.dtype]
        return f"{self.name} in {precision}"


def detect(bf16: bool = True, fp16: bool = False) -> Hardware:
    """Half precision where it is wanted and the device computes it natively; emulated, it is slower than fp32."""
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        card = torch.cuda.get_device_properties(device)
        if fp16 or (bf16 and not torch.cuda.is_bf16_supported(including_emulation=False)):
            dtype = torch.float16
        else:
            dtype = torch.bfloat16 if bf16 else torch.float32
        return Hardware(device, dtype, card.name, card.total_memory)
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    dtype = torch.bfloat16 if bf16 and not fp16 and native else torch.float32
    name = f"the CPU (no GPU; threads: {torch.get_num_threads()})"
    return Hardware(torch.device("cpu"), dtype, name, psutil.virtual_memory().total)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "t allocate memory" in str(error)


def for_evaluation() -> Hardware:
    """fp32 on a CPU, where scores then do not depend on how rows are batched; the card's half precision on a GPU."""
    return detect(bf16=torch.cuda.is_available())
