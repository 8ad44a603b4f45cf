"""transformers chooses the model's code by model_type, and engines by architectures. Do the two name one model?"""

from layerproof.checkpoint.config_classes import model_types_of
from layerproof.checkpoint.description import CONFIG
from layerproof.checkpoint.loader import LoaderError, ask_loader
from layerproof.core.findings import Finding, NotChecked, Rule
from layerproof.models.drafts import declares_draft
from layerproof.models.families import DEEPSEEK_LINE, SAME_MODEL_TYPE, family_of
from layerproof.stages.structure.configs.differences import value_due
from layerproof.stages.structure.configs.source_config import identity_differences
from layerproof.stages.structure.context import Findings, StructureContext

WRONG_ARCHITECTURE = Rule(
    "wrong-architecture",
    summary="`architectures` in config.json names the class of another family than `model_type` does.",
    why="Engines build that class, and refuse the weights or compute something else with them. It is a warning if "
    "engines serve both with one class, and if a well-known family names a class that transformers does not have.",
    hint="Take architectures and model_type from the source model's config.json.",
    repair="with --source",
)


def architectures(context: StructureContext) -> Findings:
    """Only where transformers knows the model_type, and the checkpoint has no code of its own to name."""
    config = context.checkpoint.config
    if not context.config.resolved or config.get("auto_map") or declares_draft(config):
        return
    match config.get("architectures"):
        case [str(name), *_] if not name.startswith("FSDP"):  # which has its own rule
            try:
                finding = _judged(context, name, ask_loader(model_types_of, name))
            except LoaderError as error:
                yield NotChecked(what=f"the architectures in {CONFIG}", why=str(error))
                return
            if finding:
                yield finding.model_copy(update={"subjects": _names_due(context)})


def _names_due(context: StructureContext) -> frozenset[str]:
    """Those of the source, which config-differs gives."""
    source = context.source_config
    differences = identity_differences(context.config, source) if source and source.written else ()
    return frozenset(value_due(difference.what, difference.theirs) for difference in differences)


def _judged(context: StructureContext, name: str, owners: list[str]) -> Finding | None:
    """A multimodal model may be served by its language model's class."""
    model_type = str(context.checkpoint.config["model_type"])
    ours = {SAME_MODEL_TYPE.get(each, each) for each in (model_type, context.architecture.model_type)}
    said = f"{CONFIG} has the model_type {model_type} and the architecture {name[:80]!a}"
    if not owners and family_of(context.checkpoint.config).known_shapes:
        return WRONG_ARCHITECTURE.at(f"{said}, which transformers does not have.", [CONFIG], severity="warning")
    if owners and ours.isdisjoint(SAME_MODEL_TYPE.get(each, each) for each in owners):
        has_one_class = DEEPSEEK_LINE.issuperset((model_type, *owners))
        message = f"{said}, which is a class of {min(owners, key=len)}."
        return WRONG_ARCHITECTURE.at(message, [CONFIG], severity="warning" if has_one_class else "error")
    return None


CHECKS = [architectures]
