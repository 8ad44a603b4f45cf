import pytest
import torch

from layerproof.core.gc_pause import gc_paused
from layerproof.streaming.memory import WORTH_COLLECTING_BYTES, run_within_cap
from tests.support.streaming import torch_device


def leave_garbage(size):
    cycle = [torch.empty(size, dtype=torch.uint8, device="cuda")]
    cycle.append(cycle)
    return size


@pytest.mark.gpu
def test_what_a_run_leaves_in_a_cycle_is_freed():
    with gc_paused():
        before = torch.cuda.memory_allocated()
        assert run_within_cap(torch_device("cuda"), None, lambda _: leave_garbage(2 * WORTH_COLLECTING_BYTES))
        assert torch.cuda.memory_allocated() <= before


@pytest.mark.gpu
def test_a_capped_run_begins_with_no_garbage_at_all():
    with gc_paused():
        before = torch.cuda.memory_allocated()
        leave_garbage(1024)
        assert run_within_cap(torch_device("cuda"), 1, lambda _: torch.cuda.memory_allocated()).result <= before
