"""`layerproof inspect`: the structure stage alone, without the weights, torch or Prefect."""

from layerproof.cli.flags import InspectFlags, Model


def inspect(model: Model, *, flags: InspectFlags | None = None) -> int:
    """Check a checkpoint's headers, configs and scalar scales. A hub model is read in place, not downloaded."""
    from layerproof.checks.fetch import open_headers, resolve
    from layerproof.checks.run import LEFT_TO_CHECK, LEFT_TO_VALIDATE, Run
    from layerproof.checks.structure import check_structure
    from layerproof.cli.output import show
    from layerproof.report.history import keep
    from layerproof.stages import Stage

    # A config shared with `validate` may name a source and a GPU, and neither is wanted here.
    settings = (flags or InspectFlags()).settings()
    settings = settings.model_copy(update={"source": None, "device": "cpu", "stages": [Stage.STRUCTURE]})
    run = Run(settings, device=None)
    request = resolve(model, settings)
    run.stage(Stage.STRUCTURE, lambda: check_structure(open_headers(request), settings))
    report = run.report(request.model.identity, gaps=[LEFT_TO_CHECK, LEFT_TO_VALIDATE])
    return show(report, keep(report, settings.out))
