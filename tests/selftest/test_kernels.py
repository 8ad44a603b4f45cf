import pytest

from layerproof.selftest.kernels import kernel_results
from layerproof.selftest.kernels.mla import FIXTURES
from layerproof.settings import Settings

# What a machine may lack: a GPU, or the memory for a cache of 4 GB.
MAY_NOT_RUN = {"corrupts the CUDA context", "overflows a 32-bit page offset"}


@pytest.mark.slow
@pytest.mark.parametrize("area", ["attention", "flex", "linear", "mla"])
def test_every_wrong_kernel_is_caught_and_every_right_one_passes(area, device):
    results = list(kernel_results(Settings(device=device), [area]))
    excused = MAY_NOT_RUN if device == "cpu" else ()
    assert [result for result in results if not (result.ok or (result.ok is None and result.name in excused))] == []
    assert {(result.area, result.planted) for result in results} == {(area, True), (area, False)}


def test_there_are_at_least_twenty_wrong_mla_kernels():
    assert len({fixture.name for fixture in FIXTURES if fixture.caught_by}) >= 20
