"""`layerproof inspect`: the structure stage alone, without the weights, torch or Prefect."""

import time

from layerproof.cli.flags import InspectFlags, Model


def inspect(model: Model, *, flags: InspectFlags | None = None) -> int:
    """Check a checkpoint's headers, configs and scalar scales. A hub model is read in place, not downloaded."""
    from layerproof.checks.environment import describe_environment
    from layerproof.checks.fetch import open_headers, resolve
    from layerproof.checks.preflight import preflight
    from layerproof.checks.stage import run_stage
    from layerproof.checks.structure import check_structure
    from layerproof.cli.output import show
    from layerproof.report.assembly import assemble
    from layerproof.report.findings import NotChecked
    from layerproof.report.history import keep
    from layerproof.report.record import ModelIdentity
    from layerproof.stages import Stage

    started = time.monotonic()
    # A config shared with `validate` may name a source and a GPU, and neither is wanted here.
    settings = (flags or InspectFlags()).settings()
    settings = settings.model_copy(update={"source": None, "device": "cpu", "stages": [Stage.STRUCTURE]})
    preflight(settings)
    request = resolve(model, settings)
    report = assemble(
        [run_stage(Stage.STRUCTURE, settings, lambda: check_structure(open_headers(request), settings))],
        model=ModelIdentity(id=request.model.id, revision=request.model.revision),
        source=None,
        environment=describe_environment(None),
        settings=settings.model_dump(mode="json"),
        seconds=time.monotonic() - started,
    )
    report.not_checked += [
        NotChecked(what="block scales and the values of all weights", why="run `layerproof check`"),
        NotChecked(what="the kernel stages, generation and quality", why="run `layerproof validate`"),
    ]
    return show(report, keep(report, settings.out))
