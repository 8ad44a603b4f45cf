import pytest

from layerproof.cli.app import run
from layerproof.report.files import load_report
from tests.support.checkpoints import HUB_MODEL


@pytest.mark.slow
@pytest.mark.hub
def test_the_demos_copy_matches_the_original_and_streams_exactly(prefect_server, tmp_path):
    assert run(["demo", "--stages", "projections,generation", "--out", str(tmp_path)]) == 0

    report = load_report(tmp_path)
    quantised = [row for row in report.projections if row.format == "nvfp4"]
    assert (report.source.id, report.findings, len(quantised)) == (HUB_MODEL, [], 30 * 7)
    assert all(20 < row.sqnr_db < 21.5 for row in quantised)
