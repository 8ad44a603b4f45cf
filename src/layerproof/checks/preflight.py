"""Mistakes in the settings that would otherwise show only after hours of work."""

from importlib.util import find_spec

from layerproof.errors import UsageError
from layerproof.report.files import require_writable
from layerproof.settings import Settings
from layerproof.stages import Stage


def preflight(settings: Settings) -> None:
    """Raises UsageError. Imports torch only for the settings that need it."""
    if set(settings.stages) == {Stage.QUALITY} and settings.source is None:
        raise UsageError("The only stage asked for is quality, which needs a model to compare with. Give --source.")
    if settings.flow.ray_address is not None:
        _require_ray(settings)
    if settings.device.startswith("cuda"):
        from layerproof.device.inventory import devices

        devices(settings.device)
    if Stage.QUALITY in settings.stages and settings.quality.text is not None:
        from layerproof.checks.quality.text import read_text

        read_text(settings.quality)
    require_writable(settings.out)


def _require_ray(settings: Settings) -> None:
    if find_spec("prefect_ray") is None:
        raise UsageError("flow.ray_address needs Ray. Install it with `pip install 'layerproof[ray]'`.")
    if ":" in settings.device:
        raise UsageError(f"Ray chooses each layer's GPU, so it cannot be {settings.device}. Use --device cuda.")
