"""The four kernel stages: hard inputs, references in fp64, and one rule to compare by."""

from layerproof.checks.kernels.stage import check_kernel_stage

__all__ = ["check_kernel_stage"]
