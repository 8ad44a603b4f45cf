"""Mistakes in a run's settings that would otherwise show only after hours of work."""

import shutil
import socket
from collections.abc import Collection
from importlib.util import find_spec
from urllib.parse import urlsplit

from layerproof.backends.lookup import require_ref
from layerproof.core.errors import CannotRunError, UsageError
from layerproof.core.stages import Stage
from layerproof.report.files import require_writable
from layerproof.settings import Settings

CONNECT_SECONDS = 10  # a head node accepts at once; this allows for a few lost packets


def preflight(settings: Settings) -> None:
    """Imports torch only for the settings that need it."""
    if settings.flow.ray_address is not None:
        _require_ray(settings.flow.ray_address, settings.device)
    if settings.device.startswith("cuda"):
        from layerproof.device.inventory import devices

        devices(settings.device)
    if Stage.QUALITY in settings.stages and settings.quality.text is not None:
        from layerproof.stages.quality.text import read_text

        read_text(settings.quality)
    if Stage.SERVING in settings.stages:
        _require_a_way_to_serve(settings)
    require_kernels(settings, settings.stages)
    require_writable(settings.out)


def require_kernels(settings: Settings, stages: Collection[Stage]) -> None:
    """Refuses a REF that names nothing, if one of these stages would load it. Whether it can run is theirs to say."""
    running = set(stages) & set(settings.stages)
    if settings.flow.ray_address is not None:
        running.discard(Stage.PROJECTIONS)  # its kernel need only be on the cluster
    if running & {Stage.LINEAR, Stage.PROJECTIONS} and settings.kernels.linear.lower() != "auto":
        from layerproof.backends import linear

        require_ref("linear", settings.kernels.linear, linear.BUILT_IN)
    if Stage.MLA in running and settings.kernels.mla.lower() != "auto":
        from layerproof.backends import mla

        require_ref("MLA", settings.kernels.mla, mla.BUILT_IN)


def require_engine(settings: Settings) -> None:
    python = settings.engine.python
    if Stage.ENGINE in settings.stages and python is not None and not shutil.which(python):
        raise UsageError(f"{python} is not a program. Give --engine-python the path of your vLLM's Python.")


def _require_a_way_to_serve(settings: Settings) -> None:
    endpoint, command = settings.serving.endpoint, settings.serving.command
    if endpoint is None and command is None:
        if set(settings.stages) == {Stage.SERVING}:
            raise UsageError("The only stage asked for is serving, which needs a server. Give --endpoint.")
        return
    from layerproof.stages.quality.text import read_text
    from layerproof.stages.serving.connection import endpoint_key

    read_text(settings.quality)
    endpoint_key()
    if endpoint is None and command is not None:
        if not shutil.which(command[0]):
            raise UsageError(f"serving.command starts with {command[0]}, which is not a program.")
        if settings.storage.delete_original:
            raise UsageError("serving.command serves the files that --delete-original frees. Leave one of them out.")


def _require_ray(address: str, device: str) -> None:
    if find_spec("prefect_ray") is None:
        raise UsageError("flow.ray_address needs Ray. Install it with `pip install prefect-ray`.")
    if ":" in device:
        raise UsageError(f"Ray chooses each layer's GPU, so it cannot be {device}. Use --device auto.")
    try:
        head = urlsplit(f"//{address.removeprefix('ray://')}")
        socket.create_connection((head.hostname, head.port or 0), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise CannotRunError(
            f"No Ray cluster answers at {address} ({error}). Start it, or unset flow.ray_address."
        ) from None
