"""Measures one layer in a device's worker, or takes the result from the cache if the same bytes were measured."""

import pickle
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from pydantic import BaseModel

from layerproof.backends.linear import load_linear_kernel
from layerproof.backends.refs import surroundings
from layerproof.core.errors import CannotRunError, TransientError, is_for_the_caller, reason_for
from layerproof.core.findings import Finding
from layerproof.core.identity import KernelIdentity
from layerproof.device.inventory import Device
from layerproof.device.lease import lease
from layerproof.device.worker import Worker, WorkerCrashedError, WorkerRaisedError, WorkerTimeoutError
from layerproof.formats.nvfp4.codec import encode
from layerproof.formats.nvfp4.format import TILE_ROWS
from layerproof.formats.weight import Format
from layerproof.io.ring import can_use_triton
from layerproof.settings import Settings
from layerproof.settings.sections import KernelSettings
from layerproof.stages.kernels.case import KERNEL_CRASHED
from layerproof.stages.kernels.runner import KERNEL_HUNG
from layerproof.stages.projections.job import LayerJob
from layerproof.stages.projections.measure import measure_on_device
from layerproof.stages.projections.measurements import LayerResult
from layerproof.store.cache import cache_key, forget, recall, remember
from layerproof.store.digests import sample_hash, transfer
from layerproof.store.hashing_reader import HashingReader
from layerproof.store.layout import Layout, lay_out

SLOWEST_STORAGE = 10e6  # bytes a second: reading at this rate is not yet taken for a hang

# By run. A kernel that has crashed or hung on one layer is not waited for on sixty more.
_broken_kernels: dict[str, Finding] = {}
# By run and device. A worker would stand idle while it is asked again for each layer.
_identities: dict[tuple[str, Device], KernelIdentity] = {}
# Two layers that took turns at the GIL would both be ready late, while the device waits for either.
_preparing = threading.Lock()


def measure_or_explain(job: LayerJob, settings: Settings, *, will_retry: bool = False) -> LayerResult:
    """A layer that breaks is left unfinished, and the findings of the others stand."""
    try:
        return measure_layer(job, settings)
    except (Exception, SystemExit) as error:
        if is_for_the_caller(error, will_retry=will_retry):
            raise
        return LayerResult(module=job.module, unfinished=reason_for(error))


def measure_layer(job: LayerJob, settings: Settings) -> LayerResult:
    """A layer is hashed as it is measured. Only if a sample says that it may be in the cache is it hashed first."""
    with _preparing:
        layouts = [lay_out(tensors) for tensors in (job.tensors, *job.source_modules.values())]
        pickled, environment = _pickled(job, layouts), surroundings()
    inputs = _pairing(job), job.recipe, job.plain_norms, job.offset_norms, job.value_head, settings.projections
    kernel_ref = settings.kernels.linear if _has_nvfp4(job) else None
    seen = cache_key("projections seen", inputs, kernel_ref, [sample_hash(layout) for layout in layouts])
    may_reuse = settings.kernels.reuse or kernel_ref is None
    digests = _hash_first(job, layouts) if may_reuse and recall(seen, _Seen) else None
    with lease(settings.device) as worker:
        kernel, why_not = _kernel_for(job, settings, worker)
        key = partial(cache_key, "projections", inputs, kernel and (kernel, environment), worker.device.kind)
        reused = recall(key(digests), LayerResult) if digests else None
        result = reused or _measure(job, pickled, settings, worker, kernel)
    if job.digest and result.digest and result.digest != job.digest:
        raise TransientError(f"{job.module} changed on disk after it was sharded.")
    if result.kernel not in (None, kernel):  # a worker that was started again has loaded it anew
        raise CannotRunError(f"the linear kernel {kernel_ref} changed during the run")
    if not reused:
        measured = key([result.digest, *result.source_digests.values()])
        if _is_cacheable(result):
            remember(measured, result)
            remember(seen, _Seen())
        else:
            forget(measured)  # or an old pass would outlive a new failure
    result.reused, result.kernel, result.kernel_not_checked = bool(reused), kernel, why_not or result.kernel_not_checked
    return result


class _Seen(BaseModel):
    """Marks that a layer with these few bytes has a result. It is never a reason to trust that result."""


def _hash_first(job: LayerJob, layouts: Sequence[Layout]) -> list[str]:
    own, *theirs = layouts
    return [job.digest or transfer(own), *map(transfer, theirs)]


def _pickled(job: LayerJob, layouts: Sequence[Layout]) -> bytes:
    """The layouts have the job's lists of tensors too, and those take long to send."""
    bare = replace(job, tensors=[], source_modules={module: [] for module in job.source_modules})
    return pickle.dumps((bare, layouts))


def _pairing(job: LayerJob) -> object:
    """What the configs decide and the bytes do not: which matrices are transposed, and which rows are compared."""
    pairs = [
        (matrix.name, matrix.rescaling.name, rows.weight.name, rows.weight.transposed, repr(rows.keep))
        for matrix in job.matrices
        for rows in matrix.source
    ]
    return [matrix.name for matrix in job.matrices if matrix.weight.transposed], pairs


def _has_nvfp4(job: LayerJob) -> bool:
    return any(matrix.weight.format is Format.NVFP4 for matrix in job.matrices)


def _is_cacheable(result: LayerResult) -> bool:
    """What went wrong with a kernel may have been mended in a way that the key cannot see."""
    passed = all(measurement.kernel.allowance_used <= 1 for measurement in result.measurements if measurement.kernel)
    return passed and not (result.unfinished or result.kernel_findings or result.kernel_not_checked)


def _kernel_for(job: LayerJob, settings: Settings, worker: Worker) -> tuple[KernelIdentity | None, str | None]:
    """The kernel that this layer goes through, or else why it cannot."""
    if not _has_nvfp4(job):
        return None, None
    if (key := (job.run, worker.device)) not in _identities:
        try:
            _identities[key] = worker.call(_identify, settings.kernels, timeout=settings.kernels.timeout_seconds)
        except CannotRunError as error:
            return None, reason_for(error)
    return _identities[key], None


def _identify(device: torch.device, settings: KernelSettings) -> KernelIdentity:
    return load_linear_kernel(settings.linear, device, tuple(settings.trusted_repos)).identity


def _measure(
    job: LayerJob, pickled: bytes, settings: Settings, worker: Worker, kernel: KernelIdentity | None
) -> LayerResult:
    """If the pass breaks with the kernel and not without it, the kernel is at fault and the layer is still judged."""
    size = sum(tensor.length for tensors in (job.tensors, *job.source_modules.values()) for tensor in tensors)
    timeout = settings.kernels.timeout_seconds + size / SLOWEST_STORAGE
    call = partial(worker.call, _measure_and_hash, pickled, settings, timeout=timeout)

    def run(ref: str | None) -> LayerResult:
        try:
            return call(ref)
        except WorkerCrashedError:  # once may be the system's doing
            return call(ref)

    blamed, not_checked = _broken_kernels.get(job.run) if kernel else None, None
    if kernel is not None and blamed is None:
        try:
            return run(settings.kernels.linear)
        except (WorkerCrashedError, WorkerRaisedError, WorkerTimeoutError) as error:
            rule = KERNEL_HUNG if isinstance(error, WorkerTimeoutError) else KERNEL_CRASHED
            blamed = rule.at(f"The linear kernel {kernel.name} broke off on {job.label}: {error}", [job.module])
        except TransientError:
            raise
        except CannotRunError as error:  # it lacked memory, a disk or a package, which is not its fault
            not_checked = f"the linear kernel {kernel.name} could not be checked: {error}"
    try:
        result = run(None)
    except TransientError:
        raise
    except CannotRunError as error:
        return LayerResult(module=job.module, unfinished=reason_for(error))
    result.kernel_not_checked = not_checked
    if blamed is not None:
        result.kernel_findings = [_broken_kernels.setdefault(job.run, blamed)]
    return result


def _measure_and_hash(device: torch.device, pickled: bytes, settings: Settings, kernel_ref: str | None) -> LayerResult:
    job, layouts = pickle.loads(pickled)
    try:
        reader, trusted = HashingReader(device, layouts), tuple(settings.kernels.trusted_repos)
        result = measure_on_device(device, job, settings.projections, kernel_ref, trusted, reader)
        result.digest, *theirs = reader.digests()
    except torch.OutOfMemoryError:
        raise CannotRunError(f"{device} ran out of memory. Is another program using it?") from None
    result.source_digests = dict(zip(job.source_modules, theirs, strict=True))
    return result


def load_libraries(device: torch.device) -> None:
    """Does a little of what measuring does, since CUDA, cuBLAS, Triton and the ring each start at their first use."""
    if can_use_triton(device):
        from layerproof.formats.nvfp4 import triton_kernels

        matrix = torch.ones(TILE_ROWS, TILE_ROWS, device=device)
        torch.matmul(triton_kernels.decode(encode(matrix), matrix.dtype), matrix)
