"""Does each engine apply the rotations that the config leaves for run time?"""

from collections.abc import Iterator

from layerproof.core.findings import NotChecked, Rule
from layerproof.engines.engine import Engine
from layerproof.engines.modules import spellings
from layerproof.formats.declaration import Rotation
from layerproof.formats.patterns import BadPatternError
from layerproof.stages.structure.context import Findings, StructureContext

ROTATION_NOT_APPLIED = Rule(
    "rotation-not-applied",
    summary="An engine does not apply a rotation that transform_config leaves for run time.",
    why="The weights hold its inverse, so without it the layer's output is noise. SGLang never reads transform_config. "
    "vLLM passes over routed experts and the head, and stops on a bias or with more than one GPU. It is a warning "
    "when no target is given.",
    hint="Serve it with an engine that applies it, or export it with rotations that fold into the weights.",
)


def run_time_rotations(context: StructureContext) -> Findings:
    for declaration in context.schemes.declarations[:1]:
        for engine in context.engines if declaration.rotations else ():
            try:
                gaps = [gap for rotation in declaration.rotations for gap in _gaps(context, engine, rotation)]
            except BadPatternError as error:
                yield NotChecked(what=f"whether {engine.title} applies the rotations", why=str(error))
                continue
            for where, layers in gaps[:1]:
                message = f"{engine.title} {engine.version} does not apply transform_config's rotations {where}."
                yield ROTATION_NOT_APPLIED.at(message, layers or [declaration.file], severity=context.engine_severity)


def _gaps(context: StructureContext, engine: Engine, rotation: Rotation) -> Iterator[tuple[str, list[str]]]:
    """Where the engine does not apply it, and the layers concerned."""
    if rotation.location not in engine.rotates_at:
        yield f"at the location {rotation.location}" if engine.rotates_at else "at all", []
        return
    if sizes := [target.tp for target in context.targets if target.engine == engine.name and target.tp > 1]:
        yield f"at tp{sizes[0]}", []
    roles, weights = context.roles, context.checkpoint.weights
    matrices = [weight.name for weight in context.weights if len(weight.shape) == 2]
    passed_over = {
        "to routed experts": [name for name in matrices if roles[name].is_routed],
        "to the head": [name for name in matrices if roles[name].part == "lm_head"],
        "to a layer with a bias": [name for name in matrices if name.endswith("_proj") and f"{name}.bias" in weights],
    }
    for where, names in passed_over.items():
        spelled = {name: [*spellings(name, roles[name]), "Linear"] for name in names}
        targeted = (name for name in names if rotation.targets.matches_regex(spelled[name]))
        if rotated := [name for name in targeted if not rotation.ignored.matches_regex(spelled[name])]:
            yield where, rotated


CHECKS = [run_time_rotations]
