"""Settings of the four kernel stages."""

from pydantic import PositiveFloat

from layerproof.settings.fields import Section


class KernelSettings(Section):
    linear: str = "auto"
    """The NVFP4 linear kernel: a built-in name, a `kernels` repo or folder, or a module."""
    mla: str = "auto"
    """The paged MLA decode kernel, given in the same ways."""
    timeout_seconds: PositiveFloat = 600
    """A kernel that takes longer than this over one step is taken to hang."""
