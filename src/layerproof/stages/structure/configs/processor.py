"""Does a multimodal model have the files that say how its images and sounds are prepared, and are they the source's?"""

from typing import Any

from layerproof.checkpoint.description import Checkpoint, Damage
from layerproof.checkpoint.opening import unreadable
from layerproof.core.findings import NotChecked, Rule
from layerproof.io.files import read_json
from layerproof.models.config_keys import flattened, mean_the_same
from layerproof.stages.structure.configs.differences import ConfigDifference, differences_in
from layerproof.stages.structure.context import VISION, Findings, StructureContext
from layerproof.stages.structure.files import damage_findings

PROCESSOR = "processor_config.json"
PREPROCESSOR = "preprocessor_config.json"
VIDEO_PREPROCESSOR = "video_preprocessor_config.json"
# transformers 5 saves each part under its key in processor_config.json. Before, it had a file of its own.
PARTS = {"image_processor": PREPROCESSOR, "feature_extractor": PREPROCESSOR, "video_processor": VIDEO_PREPROCESSOR}
TOWERS = ("vision_config", "audio_config", "thinker_config")
# The tower was trained on these. Sizes and counts of tiles may be changed on purpose.
TRAINED_WITH = frozenset(
    """image_mean image_std do_normalize do_rescale rescale_factor patch_size merge_size temporal_patch_size
    image_seq_length sampling_rate feature_size hop_length n_fft""".split()  # noqa: SIM905
)

MISSING_PROCESSOR = Rule(
    "missing-processor",
    severity="warning",
    summary="A multimodal model lacks its processor's files. It is an error if the source has them.",
    why="Quantisers save the model and the tokenizer, and often no more. Engines build the processor at start-up, "
    "and fail unless they are told to serve text alone.",
    hint="Copy the *processor_config.json files from the source model.",
    repair="with --source",
)


class ProcessorFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tables: dict[str, dict[str, Any]] = {}
        self.damage: list[Damage] = []
        for name in filter(checkpoint.files.sizes.__contains__, (PROCESSOR, PREPROCESSOR, VIDEO_PREPROCESSOR)):
            try:
                self.tables[name] = read_json(checkpoint.files, name)
            except (ValueError, OSError) as error:
                self.damage.append(unreadable(checkpoint.files, name, error))

    def part(self, key: str) -> tuple[str, dict[str, Any]]:
        """The file that a loader takes it from, and its settings: none if it is absent."""
        if isinstance(nested := self.tables.get(PROCESSOR, {}).get(key), dict):
            return PROCESSOR, nested
        return PARTS[key], self.tables.get(PARTS[key], {})

    @property
    def prepares_inputs(self) -> bool:
        return any(self.part(key)[1] for key in PARTS if key != "video_processor")


def processor(context: StructureContext) -> Findings:
    if not _needs_a_processor(context):
        return
    ours = ProcessorFiles(context.checkpoint)
    theirs = ProcessorFiles(context.source) if context.source else None
    if ours.damage:
        yield from damage_findings(ours.damage)
    elif theirs and (lost := _lost_files(ours, theirs)):
        message = f"The source has {' and '.join(lost)}, and this multimodal model does not."
        is_certain = (theirs.prepares_inputs and not ours.prepares_inputs) or not ours.tables
        yield MISSING_PROCESSOR.at(message, lost, severity="error" if is_certain else "warning")
    elif ours.prepares_inputs:
        yield from _against_source(ours, theirs) if theirs else ()
    elif context.config.resolved and not (context.config.has_own_class and ours.tables):
        message = f"The model is multimodal, but has no {PREPROCESSOR}, nor its settings in a {PROCESSOR}."
        yield MISSING_PROCESSOR.at(message, [PREPROCESSOR])
    else:
        yield NotChecked(what="whether processor files are absent", why="the family may need none; give --source")


def _needs_a_processor(context: StructureContext) -> bool:
    """A language model that is released alone may keep its tower's config."""
    config = context.checkpoint.config
    if config.get("language_model_only") is True or not any(isinstance(config.get(key), dict) for key in TOWERS):
        return False
    is_causal = "CausalLM" in str(config.get("architectures"))
    return not is_causal or any(VISION.search(module) or "audio" in module for module in context.checkpoint.modules)


def _lost_files(ours: ProcessorFiles, theirs: ProcessorFiles) -> list[str]:
    if not ours.tables:
        return list(theirs.tables)
    return sorted({theirs.part(key)[0] for key in PARTS if theirs.part(key)[1] and not _has_part(ours, key)})


def _has_part(files: ProcessorFiles, key: str) -> bool:
    """The old file does not say whether it is for images or for sounds."""
    return bool(files.part(key)[1]) if key == "video_processor" else files.prepares_inputs


def _against_source(ours: ProcessorFiles, theirs: ProcessorFiles) -> Findings:
    """Saving writes defaults out and leaves others away, so a key counts only if both give it."""
    pairs = [(*ours.part(key), theirs.part(key)[1]) for key in PARTS]
    one, other = (
        {k: v for k, v in side.tables.get(PROCESSOR, {}).items() if k not in PARTS} for side in (ours, theirs)
    )
    by_file: dict[str, list[ConfigDifference]] = {}
    for file, table, their_table in (*pairs, (PROCESSOR, one, other)):
        wanted = dict(flattened(their_table))
        by_file.setdefault(file, []).extend(
            ConfigDifference(key, value, wanted[key], "error" if key in TRAINED_WITH else "warning")
            for key, value in flattened(table)
            if None not in (value, wanted.get(key)) and not key.endswith("_type")
            if not mean_the_same(value, wanted[key])
        )
    for file, differences in by_file.items():
        yield from differences_in(file, differences)


CHECKS = [processor]
