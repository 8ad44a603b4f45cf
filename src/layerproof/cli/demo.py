"""`layerproof demo`: the whole flow on a small real model."""

from pathlib import Path

from layerproof.cli.flags import RunFlags
from layerproof.cli.output import progress_bars
from layerproof.cli.validate import run_validation
from layerproof.core import progress
from layerproof.core.errors import CannotRunError
from layerproof.settings import Settings
from layerproof.store.home import area

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(*, flags: RunFlags | None = None) -> int:
    """Download SmolLM2-135M-Instruct (270 MB), quantise it to NVFP4, and validate the copy against it."""
    from layerproof.pipeline.preflight import preflight

    settings = (flags or RunFlags()).settings()
    preflight(settings)
    with progress_bars():
        copy, source = _quantised_copy()
    return run_validation(str(copy), settings.model_copy(update={"source": source, "revision": None}))


def _quantised_copy() -> tuple[Path, str]:
    """The copy's folder, and the revision that it was made from."""
    from filelock import FileLock

    from layerproof.selftest.export import write_nvfp4_copy
    from layerproof.stages import fetch
    from layerproof.stages.context import Context

    outcome, fetched = fetch.run(Context(Settings(), fetch.resolve(MODEL, Settings())))
    if outcome.findings:
        raise CannotRunError(f"The download of {MODEL} is damaged: {outcome.findings[0].message}")
    original = fetched.checkpoint
    assert original is not None
    folder = area("models") / "SmolLM2-135M-Instruct-NVFP4"
    with FileLock(f"{folder}.lock"), progress.track("quantising it to NVFP4", 1) as advance:
        write_nvfp4_copy(original, folder)
        advance(1)
    return folder, f"{MODEL}@{original.revision}"
