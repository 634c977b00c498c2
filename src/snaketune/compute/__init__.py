"""The forward pass on a prefix tree, with its attention kernels, fused operators and CPU tuning."""
