"""Runs a stage's suites and reports on them. Each case is one call to the worker, so a crash is traced to its case."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from layerproof.backends.refs import surroundings
from layerproof.core import progress
from layerproof.core.catalogue import catalogue
from layerproof.core.errors import CannotRunError, TransientError
from layerproof.core.findings import Finding, NotChecked, Rule
from layerproof.core.identity import KernelIdentity
from layerproof.core.records import Metrics
from layerproof.core.stages import Stage
from layerproof.device.inventory import Device
from layerproof.device.lease import lease
from layerproof.device.memory import free_cached_memory
from layerproof.device.worker import Worker, WorkerCrashedError, WorkerTimeoutError
from layerproof.report.details import KernelCase
from layerproof.report.ranking import nan_as_worst
from layerproof.report.record import Outcome
from layerproof.settings.sections import KernelSettings
from layerproof.stages.context import Context
from layerproof.stages.kernels.case import KERNEL_CRASHED, Case, CaseAborted, CaseGroup, Result, Suite
from layerproof.store.cache import cache_key, cached, forget

LOAD_SECONDS = 120.0  # added to the time limit while a kernel is imported, downloaded or built
IDLE_BYTES = 2**31  # of freed GPU memory, which the worker may keep between cases
LOADING = "loading"  # stands for a case's name when the kernel does not survive that
NO_GPU = NotChecked(what="GPU kernels", why="no GPU kernel was checked; use --device cuda")
AFTER_CRASH = "the kernel crashed or hung before it; each can be run alone with `layerproof kernels --case`"
NAMED_CASES = 3  # in a list of cases; the others are counted


@dataclass(frozen=True)
class CaseRun:
    case: str
    result: Result
    reused: bool = False
    unfinished: str | None = None  # why layerproof itself could not do the case


class SuiteRun:
    """One suite on one worker. Raises CannotRunError if the kernel cannot be loaded."""

    def __init__(self, worker: Worker, suite: Suite, settings: KernelSettings) -> None:
        self.suite, self.device = suite, worker.device
        self._worker, self._settings = worker, settings
        self._fatal: Result | None = None
        try:
            timeout = settings.timeout_seconds + LOAD_SECONDS
            self.identity = worker.call(_identify, suite.load, suite.ref, timeout=timeout)
        except (WorkerCrashedError, WorkerTimeoutError) as error:
            self.identity = KernelIdentity(name=suite.ref, origin="unknown", version="unknown")
            self._fatal = _fatal_result(error)

    def __iter__(self) -> Iterator[CaseRun]:
        """After a crash or a hang the kernel's other cases are skipped, since each might cost as much again."""
        if self._fatal:
            yield CaseRun(LOADING, self._fatal)
        common = cache_key(self.identity, self.device.kind, surroundings())
        for case in self.suite.cases:
            if self._fatal:
                yield CaseRun(case.name, Result(skipped=AFTER_CRASH))
            else:
                yield self._run_case(case, cache_key(common, self.suite.stage, repr(case)))

    def _run_case(self, case: Case, key: str) -> CaseRun:
        def run() -> Result:
            timeout = self._settings.timeout_seconds + self.suite.compile_seconds
            return self._worker.call(_run, self.suite.load, self.suite.ref, case, timeout=timeout)

        if not self._settings.reuse:
            forget(key)  # or an old pass would outlive a new failure
        try:
            return CaseRun(case.name, *cached(key, Result, run, keep=_is_clean_pass))
        except (WorkerCrashedError, WorkerTimeoutError) as error:
            self._fatal = _fatal_result(error)
            return CaseRun(case.name, self._fatal)
        except TransientError:
            raise
        except CannotRunError as error:
            return CaseRun(case.name, Result(), unfinished=str(error))


def _is_clean_pass(result: Result) -> bool:
    """Only a clean pass is cached. Anything else may have been fixed in a way that the key cannot see."""
    return result.rule is None and result.skipped is None


KERNEL_HUNG = Rule(
    "kernel-hung",
    blame="kernel",
    summary="A kernel did not return in time, and its process was killed.",
    why="The same input would stall a server and hold its GPU.",
    hint="Raise kernels.timeout_seconds if it was only compiling, or the machine is busy. Else serve with another.",
)


def _fatal_result(error: WorkerCrashedError | WorkerTimeoutError) -> Result:
    rule = KERNEL_HUNG if isinstance(error, WorkerTimeoutError) else KERNEL_CRASHED
    return Result(rule=rule.name, detail=str(error))


class KernelMetrics(Metrics, frozen=True):
    """A stage's subclass adds a field for each highlight of its cases."""

    cases: int
    failed: int
    reused: int
    allowance_used: float | None


def run_suites(
    stage: Stage, context: Context, suites: Callable[[Context, bool], list[Suite]], metrics: type[KernelMetrics]
) -> Outcome:
    """`suites` is told whether the device is a GPU."""
    results, load_errors = [], []
    with lease(context.settings.device, can_wait=True) as worker:
        chosen = select(suites(context, worker.device.is_cuda), context.cases)
        with progress.track(stage, sum(len(suite.cases) for suite in chosen)) as advance:
            for suite in chosen:
                try:
                    suite_run = SuiteRun(worker, suite, context.settings.kernels)
                except TransientError:
                    raise
                except CannotRunError as error:
                    load_errors.append(str(error))
                    continue
                runs = []
                for run in suite_run:
                    runs.append(run)
                    advance(1)
                results.append(SuiteResults(suite, suite_run.identity, worker.device, runs))
    not_checked = [NotChecked(what=f"{stage}: its other cases", why="--case chose only some")] if context.cases else []
    if not worker.device.is_cuda:
        not_checked.append(NO_GPU)
    ran = [run for each in results for run in each.ran]
    unfinished = " ".join([*load_errors, *(reason for each in results for reason in each.unfinished())])
    return Outcome(
        findings=[finding for each in results for finding in each.findings()],
        not_checked=[*not_checked, *(note for each in results for note in each.not_checked())],
        metrics=_metrics(metrics, ran),
        unfinished=unfinished or (None if ran else "None of the cases could run."),
        kernels={each.suite.title: each.identity for each in results},
        kernel_cases=[row for each in results for row in each.rows()],
    )


def ref_flags(flag: str, ref: str, settings: KernelSettings) -> list[str]:
    """What `layerproof kernels` needs to load the same kernel."""
    trust = ["--set", f"kernels.trusted_repos={','.join(settings.trusted_repos)}"] if settings.trusted_repos else []
    return [] if ref == "auto" else [flag, ref, *trust]


def select(suites: list[Suite], patterns: Sequence[str]) -> list[Suite]:
    """Keeps the cases whose ids match one of the glob patterns, or all if there is no pattern."""
    if not patterns:
        return suites
    chosen = (
        replace(suite, cases=[case for case in suite.cases if any(fnmatchcase(suite.id_of(case), p) for p in patterns)])
        for suite in suites
    )
    return [suite for suite in chosen if suite.cases]


@dataclass(frozen=True)
class SuiteResults:
    suite: Suite
    identity: KernelIdentity
    device: Device
    runs: list[CaseRun]

    @property
    def ran(self) -> list[CaseRun]:
        return [run for run in self.runs if not (run.result.skipped or run.unfinished)]

    def command(self, case: str) -> str:
        """The command line that repeats a case."""
        choice = ["--stages", self.suite.stage] if case == LOADING else ["--case", f"{self.suite.title}/{case}"]
        return shlex.join(["layerproof", "kernels", "--device", self.device.name, *choice, *self.suite.flags])

    def rows(self) -> Iterator[KernelCase]:
        for run in self.ran:
            yield KernelCase(
                stage=self.suite.stage,
                kernel=self.identity.name,
                case=run.case,
                passed=not run.result.failed,
                allowance_used=run.result.allowance_used,
                metrics=run.result.metrics,
                repeat=self.command(run.case),
            )

    def findings(self) -> Iterator[Finding]:
        """One for each rule, describing its worst case."""
        kernel = f"{self.identity.name} ({self.identity.origin}; {self.identity.version})"
        place = self.device.model + (f" with driver {self.device.driver}" if self.device.driver else "")
        for name, runs in _grouped(self.ran, lambda run: run.result.rule).items():
            worst, rule = max(runs, key=lambda run: run.result.badness), catalogue()[name]
            used = worst.result.allowance_used
            over_tolerance = used is not None and not used <= 1
            yield rule.at(
                f"The {self.suite.stage} kernel {kernel} on {place}, in {len(runs)} of {len(self.ran)} cases. "
                f"{'Worst is' if len(runs) > 1 else 'In'} {worst.case}: {worst.result.detail}.",
                count=len(runs),
                measured=used if over_tolerance else None,
                limit=1.0 if over_tolerance else None,
                severity=None if any(run.result.failed for run in runs) else "warning",
                hint=f"{rule.hint} To repeat it: {self.command(worst.case)}",
            )

    def not_checked(self) -> Iterator[NotChecked]:
        if note := self.suite.not_checked.get(self.identity.name):
            yield note
        for reason, runs in _grouped(self.runs, lambda run: run.result.skipped).items():
            for part in [runs] if reason == AFTER_CRASH else _grouped(runs, self._group_of).values():
                yield NotChecked(what=f"{self.suite.stage} kernel {self.identity.name}: {_named(part)}", why=reason)

    def _group_of(self, run: CaseRun) -> str:
        return next((group.description for group in self.suite.groups if run.case in group.names), self.suite.title)

    def unfinished(self) -> Iterator[str]:
        broken = _grouped(self.runs, lambda run: run.unfinished)
        for reason, runs in broken.items():
            yield f"{self.identity.name} could not be checked in {_named(runs)}: {reason}"
        if not (broken or self.suite.optional):
            yield from self._refused_groups()

    def _refused_groups(self) -> Iterator[str]:
        """One sentence for each reason."""
        name, sentences = self.identity.name, dict[str | None, str]()
        everything = CaseGroup("", {run.case for run in self.runs}, required=True)
        for group in self.suite.groups or [everything]:
            runs = [run for run in self.runs if run.case in group.names and run.result.skipped != AFTER_CRASH]
            refused = [run for run in runs if run.result.skipped]
            ran = len(runs) - len(refused)
            if len(refused) > ran and (ran or group.required or not self.ran):
                share = f"only {ran} of its {len(runs)} cases" if ran else "none of its cases"
                subject = f" of {group.description}" if group.description else ""
                reason = refused[0].result.skipped
                sentences.setdefault(reason, f"{name} could run {share}{subject}: {reason}.")
        yield from sentences.values()


def _metrics(record: type[KernelMetrics], ran: list[CaseRun]) -> KernelMetrics:
    used = [run.result.allowance_used for run in ran if run.result.allowance_used is not None]
    return record(
        cases=len(ran),
        failed=sum(run.result.failed for run in ran),
        reused=sum(run.reused for run in ran),
        allowance_used=max(used, key=nan_as_worst, default=None),
        **{key: value for run in ran for key, value in run.result.highlights.items()},
    )


def _grouped(runs: Iterable[CaseRun], key: Callable[[CaseRun], str | None]) -> dict[str, list[CaseRun]]:
    groups: dict[str, list[CaseRun]] = {}
    for run in runs:
        if value := key(run):
            groups.setdefault(value, []).append(run)
    return groups


def _named(runs: list[CaseRun]) -> str:
    names = ", ".join(run.case for run in runs[:NAMED_CASES])
    return names if len(runs) <= NAMED_CASES else f"{names} and {len(runs) - NAMED_CASES} more cases"


# The rest runs in the worker.


def _identify(device: torch.device, load: Callable[[str, torch.device], Any], ref: str) -> KernelIdentity:
    identity: KernelIdentity = load(ref, device).identity
    return identity


@torch.no_grad()
def _run(device: torch.device, load: Callable[[str, torch.device], Any], ref: str, case: Case) -> Result:
    try:
        return case.run(load(ref, device), device)
    except CaseAborted as aborted:
        return aborted.result
    except torch.OutOfMemoryError:
        return Result(skipped="the device ran out of memory; it needs a larger or an idle one")
    finally:
        if device.type == "cuda" and torch.cuda.memory_reserved(device) > IDLE_BYTES:
            free_cached_memory(device)
