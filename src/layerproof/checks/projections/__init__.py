"""The projections stage: plan the layers, measure each on a device, then judge all the measurements together."""

from layerproof.checks.projections.layer import measure_layer
from layerproof.checks.projections.plan import LayerJob, Plan, plan_layers
from layerproof.checks.projections.readings import LayerResult
from layerproof.checks.projections.verdict import judge

__all__ = ["LayerJob", "LayerResult", "Plan", "judge", "measure_layer", "plan_layers"]
