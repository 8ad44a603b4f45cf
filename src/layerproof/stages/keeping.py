"""Keeps the outcome of a stage that runs the model, so that an unchanged rerun starts no worker."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from layerproof.backends.refs import surroundings
from layerproof.device.inventory import devices
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.store.cache import cache_key, cached

Kept = TypeVar("Kept", bound=Outcome)


def kept_outcome(
    depends_on: Sequence[object],
    settings: Settings,
    kind: type[Kept],
    run: Callable[[], Kept],
    keep: Callable[[Kept], bool],
) -> Kept:
    """`depends_on` is all but the device, its cap and the installed packages. A reused outcome's metrics say so.

    None is kept with --trust-remote-code: a checkpoint's own code can depend on anything.
    """
    if settings.trust_remote_code:
        return run()

    def can_be_kept(outcome: Kept) -> bool:
        return not any(finding.other_tensors for finding in outcome.findings) and keep(outcome)  # JSON leaves them out

    kinds = sorted({device.kind for device in devices(settings.device)})
    key = cache_key(depends_on, kinds, settings.max_vram_gb, surroundings())
    outcome, reused = cached(key, kind, run, keep=can_be_kept)
    if reused:
        outcome.metrics = outcome.metrics.model_copy(update={"reused": True})
    return outcome
