"""What a result was measured with."""

import platform

from layerproof import __version__
from layerproof.cache import library_versions
from layerproof.report.record import Environment


def describe_environment(device: str | None) -> Environment:
    """`device` is the `--device` choice, or None for a run that used none."""
    versions = {"layerproof": __version__, "python": platform.python_version(), **library_versions()}
    if device is None:
        return Environment(versions=versions)
    from layerproof.device.inventory import devices  # imports torch

    found = devices(device)
    return Environment(
        device=", ".join(dict.fromkeys(d.model for d in found)), driver=found[0].driver, versions=versions
    )
