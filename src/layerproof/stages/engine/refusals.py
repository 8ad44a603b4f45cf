"""Did vLLM refuse the checkpoint, or did the played GPU fail it?"""

import re

from layerproof.checkpoint.description import CONFIG, Checkpoint
from layerproof.core.errors import CannotRunError
from layerproof.core.findings import Finding, Rule
from layerproof.formats.weight import Format
from layerproof.settings.targets import Target
from layerproof.stages.engine.replies import DryLoad, LoadError

QUOTED_CHARACTERS = 400
NEVER_A_VERDICT = {
    "ImportError",
    "ModuleNotFoundError",
    "MemoryError",
    "OSError",
    "FileNotFoundError",
    "PermissionError",
}
# What torch raises, through the script's tracker, of a tensor that does not fit its parameter.
MISFITS = ("RuntimeError", "IndexError")
# Kernels are chosen in these, by the libraries that are installed and by a driver that is not there.
PLATFORM_FILES = re.compile(r"^(platforms|utils|v1|compilation|distributed)/|/(kernels|oracle|attention)/")
PLATFORM_WORDS = re.compile(
    r"mock|\bmeta\b|data-(in)?dependent|allocate memory|no module named|install|driver|\b(cuda|uva|nccl|nvlink)\b|"
    r"failed to be inspected|trust_remote_code|tokenizer|processor|(backend|kernel)s?\b",
    re.IGNORECASE,
)
# vLLM quotes the checkpoint's names, and lists the architectures that it knows. Neither is a sign of anything.
QUOTED = re.compile(r"\[[^\[]*\]|\{[^{]*\}|(?<![\w.])[\w.]*\.\d+\.[\w.]*")
NOT_RECOGNISED = (
    "vLLM took the checkpoint for unquantised. Give config.json a quantization_config with a quant_method, or "
    "hf_quant_config.json a producer named modelopt."
)

LOADER_REFUSES = Rule(
    "loader-refuses",
    summary="Your vLLM's own loader refused the checkpoint's configs or headers.",
    why="The server stops at start-up with the same error or, with no architecture to go by, serves only embeddings.",
    hint="Mend what vLLM names. If another finding names the same layer, its hint says how.",
)


def refusal(checkpoint: Checkpoint, load: DryLoad, target: Target) -> Finding | None:
    """Raises CannotRunError for a failure that says nothing about the checkpoint."""
    engine, error = f"vLLM {load.version}".strip(), load.error
    if error is None:
        if load.generates or checkpoint.config.get("architectures"):
            return None
        return LOADER_REFUSES.at(
            f"{CONFIG} has no architectures, so {engine} loads it as an embedding model.", [CONFIG]
        )
    said = f"{error.type}: {' '.join(error.text.split())[:QUOTED_CHARACTERS] or 'no message'}"
    where = f" in vllm/{error.file}" if error.file else ""
    if not _is_verdict(load, error):
        raise CannotRunError(f"the script could not drive {engine} ({said}{where})")
    what = load.tensor or {"config": "the config", "build": "to build the model"}.get(load.step, "the weights")
    rank = f" on rank {load.rank}" if load.rank else ""
    is_quantised = any(weight.format is not Format.PLAIN for weight in checkpoint.weights.values())
    return LOADER_REFUSES.at(
        f"{engine} as {target} refuses {what}{rank}{where}: {said}",
        [load.tensor] if load.tensor else [],
        hint=NOT_RECOGNISED if load.step == "load" and is_quantised and not load.quantization else None,
    )


def _is_verdict(load: DryLoad, error: LoadError) -> bool:
    """vLLM's own checks are a verdict. An accident is one only while a tensor of the checkpoint is being loaded."""
    if load.step == "setup" or not error.file or NEVER_A_VERDICT & {error.type, *error.causes}:
        return False
    if PLATFORM_FILES.search(error.file) or PLATFORM_WORDS.search(QUOTED.sub("", error.text)):
        return False
    if error.raised_in == "script":
        return load.tensor is not None and error.type in MISFITS
    if error.raised_in == "vllm":
        return load.tensor is not None or (error.on_purpose and (load.step == "load" or _is_about_a_value(error)))
    is_check = error.raised_in == "library" and error.type.endswith(("ValueError", "ValidationError"))
    return (is_check and error.on_purpose) or load.tensor is not None


def _is_about_a_value(error: LoadError) -> bool:
    """Outside its quantisation methods, vLLM keeps RuntimeError for what the machine lacks."""
    return error.type != "RuntimeError" or "/quantization/" in error.file
