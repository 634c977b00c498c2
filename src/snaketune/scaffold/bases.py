"""Chooses a base that this machine can train with LoRA."""

from dataclasses import dataclass

TEXT = {
    0: "HuggingFaceTB/SmolLM2-135M-Instruct",
    5: "Qwen/Qwen2.5-0.5B-Instruct",
    10: "Qwen/Qwen2.5-1.5B-Instruct",
    20: "Qwen/Qwen3-4B-Instruct-2507",
    38: "Qwen/Qwen2.5-7B-Instruct",
}
"""By the GB of GPU memory that each wants. Its bf16 weights take at most 40% of that. None is gated, and all have
the Apache licence."""
WITH_IMAGES = {0: "HuggingFaceTB/SmolVLM-256M-Instruct", 14: "Qwen/Qwen3-VL-2B-Instruct"}
IMAGE_TOKENS = {0: 64, 14: 256}


@dataclass(frozen=True)
class Base:
    name: str
    why: str
    image_tokens: int | None


def choose(has_images: bool) -> Base:
    """Choose for the GPU that training would take, or else for the CPU."""
    from snaketune.models import hardware

    device = hardware.detect()
    return for_gpu(device.memory / 1e9 if device.device.type == "cuda" else 0, has_images)


def for_gpu(gigabytes: float, has_images: bool) -> Base:
    """Choose the largest base for a GPU of this size. With 0 there is none."""
    bases = WITH_IMAGES if has_images else TEXT
    wanted = max(size for size in bases if size <= gigabytes)
    why = f"fits this GPU's {gigabytes:.0f} GB" if gigabytes else "small, since there is no GPU here"
    return Base(bases[wanted], why, IMAGE_TOKENS[wanted] if has_images else None)
