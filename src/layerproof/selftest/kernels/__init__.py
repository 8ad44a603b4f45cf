"""Wrong kernels that the four stages must catch, and right ones that they must pass."""

from layerproof.selftest.kernels.trials import kernel_trials

__all__ = ["kernel_trials"]
