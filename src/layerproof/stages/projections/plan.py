"""Plans the stage: pairs each matrix with its source, finds the recipe, and makes a job of each layer."""

import functools
import uuid
from dataclasses import dataclass, field

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.matching import Matching, decodable_matrices, match
from layerproof.checkpoint.recipe import Recipe
from layerproof.formats.matrices import matrices
from layerproof.formats.weight import Format, Weight
from layerproof.io.reader import reader_for
from layerproof.models.architecture import Architecture
from layerproof.models.families import family_of
from layerproof.models.names import role_of
from layerproof.settings import Settings
from layerproof.stages.projections.folding import rescaling_of
from layerproof.stages.projections.job import LayerJob, Matrix
from layerproof.stages.projections.recipes import Method, find_method
from layerproof.stages.projections.recipes.pruning import kept_experts
from layerproof.stages.structure.tensors.source_tensors import by_headers
from layerproof.store.digests import tensors_of


@dataclass(frozen=True, repr=False)
class ProjectionsPlan:
    checkpoint: Checkpoint
    method: Method
    undecodable: list[Weight]
    source: Checkpoint | None
    matching: Matching | None  # None without a source, or with one whose headers show it to be the wrong one
    jobs: list[LayerJob] = field(default_factory=list)
    run: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def recipe(self) -> Recipe:
        return self.method.recipe

    @functools.cached_property
    def source_module_of(self) -> dict[str, str]:
        """By the name of a tensor."""
        modules = self.source.modules.items() if self.source else ()
        return {tensor.name: module for module, weights in modules for weight in weights for tensor in weight.tensors}


@torch.inference_mode()
def plan_layers(
    checkpoint: Checkpoint, source: Checkpoint | None, settings: Settings, matching: Matching | None = None
) -> ProjectionsPlan:
    """`matching` is the one made from the headers, if any was. It cannot say which experts pruning kept."""
    reader = reader_for(torch.device("cpu"))
    if source is None:
        matching = None
    elif matching is None or matching.pruned_routers:
        matching = match(checkpoint, source, functools.partial(kept_experts, reader))
    if source and matching and by_headers(checkpoint, source, matching):  # which the structure stage reports
        matching = None
    pairs, columns = (matching.pairs, matching.columns) if matching else ({}, {})
    by_module = {
        module: [
            Matrix(each, role_of(each.name), pairs.get(each.name, ()), source_columns=columns.get(each.name, ()))
            for each in decodable_matrices(checkpoint, weights)
        ]
        for module, weights in checkpoint.modules.items()
    }
    chosen = None if settings.projections.recipe == "auto" else Recipe(settings.projections.recipe)
    method = find_method(checkpoint, [matrix for found in by_module.values() for matrix in found], chosen, reader)
    undecodable = [weight for weight in checkpoint.weights.values() if weight.defect]
    plan = ProjectionsPlan(checkpoint, method, undecodable, source, matching)
    plan.jobs.extend(_job(plan, module, found) for module, found in by_module.items())
    return plan


def _job(plan: ProjectionsPlan, module: str, found: list[Matrix]) -> LayerJob:
    planned = [matrix._replace(source=()) if matrix.name in plan.method.rotated else matrix for matrix in found]
    if plan.recipe is Recipe.AWQ:
        layer = {matrix.role: matrix.weight for matrix in planned}
        planned = [matrix._replace(rescaling=rescaling_of(matrix, layer, plan.checkpoint)) for matrix in planned]
    weights = plan.checkpoint.modules[module]
    for tensor in (t for weight in weights for t in (weight.pre_quant_scale, weight.lora_a, weight.lora_b) if t):
        extras = matrices(Weight(tensor.name, Format.PLAIN, data=tensor))  # scanned, though the source has none
        planned += [Matrix(extra, role_of(extra.name)) for extra in extras if 0 not in extra.shape]
    theirs = {tensor.name for matrix in planned for rows in matrix.source for tensor in rows.weight.tensors}
    theirs &= plan.source_module_of.keys()  # the rows that pad a vocabulary are our own
    source_modules = dict.fromkeys(plan.source_module_of[name] for name in sorted(theirs))
    role = role_of(module)
    return LayerJob(
        run=plan.run,
        module=module,
        label=f"layer {role.layer}" if role.stack == "layers" else module,
        matrices=planned,
        recipe=plan.recipe,
        digest=plan.checkpoint.digests.get(module),
        tensors=tensors_of(plan.checkpoint, module),
        source_modules={name: tensors_of(plan.source, name) for name in source_modules} if plan.source else {},
        plain_norms=family_of(plan.checkpoint.text_config).plain_norms,
        offset_norms=plan.method.offset_norms,
        value_head=Architecture(plan.checkpoint.text_config).value_head,
    )
