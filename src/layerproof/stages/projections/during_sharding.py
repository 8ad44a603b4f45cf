"""Measures layers right after they are sharded, for a checkpoint that would be gone from the page cache by its end."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from layerproof.core.errors import UsageError
from layerproof.device.lease import lease
from layerproof.stages.context import Context
from layerproof.stages.projections import MeasureLayers
from layerproof.stages.projections.job import LayerJob
from layerproof.stages.projections.measurements import LayerResult
from layerproof.stages.projections.plan import plan_layers

log = logging.getLogger(__name__)


class EarlyMeasurement:
    """Make it before any lock on the shards is taken."""

    def __init__(self, context: Context, measure_layers: MeasureLayers) -> None:
        self.results: list[LayerResult] = []
        self._settings, self._measure_layers = context.settings, measure_layers
        self._jobs = _jobs(context)
        # A run keeps its GPU once it has had it. Two runs must not each hold what the other waits for.
        if context.settings.flow.ray_address is None:
            with lease(context.settings.device):
                pass

    def measure(self, digests: Mapping[str, str]) -> None:
        """Reads the original files of these modules, which must still give the digests that their shards have."""
        jobs = [replace(self._jobs[module], digest=digests[module]) for module in digests if module in self._jobs]
        self.results += self._measure_layers(jobs, self._settings)


def _jobs(context: Context) -> dict[str, LayerJob]:
    assert context.checkpoint is not None
    try:
        plan = plan_layers(context.checkpoint, context.source, context.settings, context.matching)
    except UsageError:
        raise
    except Exception as error:  # it is no fault of sharding, and the projections stage will meet it again
        log.debug("No layer is measured during sharding.", exc_info=error)
        return {}
    return {job.module: job for job in plan.jobs}
