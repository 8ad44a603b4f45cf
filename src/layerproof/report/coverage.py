"""What a verdict covers: what was checked, against which source, and for which targets."""

from layerproof.core.findings import NotChecked
from layerproof.core.stages import KERNEL_STAGES, Stage
from layerproof.report.headline import model_name
from layerproof.report.record import Report
from layerproof.report.wording import format_value

# The kernel stages are named together. `fetch` and `shard` only prepare the others' input.
CHECKED_BY = {
    Stage.STRUCTURE: "files, configs, tokenizer and tensor shapes",
    Stage.ENGINE: "loading in your vLLM",
    Stage.PROJECTIONS: "the weights' values",
    Stage.GENERATION: "streamed generation",
    Stage.QUALITY: "quality as served",
    Stage.SERVING: "your server's answers",
}


def what_passed(report: Report) -> str:
    """The stages that passed, in words that need no glossary."""
    passed = [stage.name for stage in report.stages if stage.status == "passed"]
    parts = [CHECKED_BY[stage] for stage in passed if stage in CHECKED_BY]
    if kernels := [stage for stage in passed if stage in KERNEL_STAGES]:
        parts.append(f"{', '.join(kernels)} kernels on {report.environment.device}")
    return "; ".join(parts) or "only that the files can be fetched"


def source_and_targets(report: Report) -> str:
    """`against org/base, for vllm:h100:tp2`. Empty for a run with no checkpoint."""
    if not report.model.id:
        return ""
    source = f"against {model_name(report.source)}" if report.source else "with no --source to compare with"
    targets = ", ".join(target_names(report))
    return f"{source}, for {targets}" if targets else f"{source}, and for no particular --target"


def target_names(report: Report) -> list[str]:
    targets = report.settings.get("targets")
    return [format_value(target) for target in targets] if isinstance(targets, list) else []


def ignored_rules(report: Report) -> list[NotChecked]:
    """Their findings are dropped, so nothing else in a report shows that they were off."""
    grades = report.settings.get("rules")
    ignored = [rule for rule, grade in grades.items() if grade == "ignore"] if isinstance(grades, dict) else []
    return [NotChecked(what=", ".join(ignored), why="ignored in the config's rules")] if ignored else []
