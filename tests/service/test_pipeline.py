"""A team's pipeline from end to end: uploads to S3, `layerproof up` with its workers, and the UI in a browser."""

import contextlib

import pytest
import yaml

from layerproof.report.series import BOARD_KEY
from tests.support.browser import CHROMIUM, CULPRIT, browser, expect, plant_nan_scale
from tests.support.checkpoints import copy_of, source_of
from tests.support.site import Site, read_until
from tests.support.waiting import patiently_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH"),
]

BROKEN = "step-10 ![x](y) <b>|"  # a name is text, whatever it means to markdown
VERDICTS = {"step-9": "PASS", BROKEN: "FAIL", "step-100": "PASS"}


def test_uploads_get_one_run_each_in_order_and_show_as_a_series(s3, tmp_path):
    healthy, broken = (copy_of("llama-modelopt", tmp_path / name) for name in ("healthy", "broken"))
    plant_nan_scale(broken)
    for name in sorted(VERDICTS):
        s3.upload(f"exports/{name}", broken if name == BROKEN else healthy)
    source = s3.upload("master", source_of(healthy.name))
    entry = {"folder": f"{s3.url}/exports", "source": source, "profile": "quick", "settings": {"device": "cpu"}}
    (tmp_path / "watch.yaml").write_text(yaml.safe_dump({"settle_seconds": 1, "folders": [entry]}))

    with contextlib.closing(Site(tmp_path)) as site:
        flags = ("--port", site.port, "--watch", "watch.yaml", "--crash-after", 1800)
        read_until(site.start("layerproof", "up", *flags, PREFECT_API_URL=""), "Ctrl-C")

        def board():
            return site.post("/artifacts/filter", artifacts={"key": {"any_": [BOARD_KEY]}})

        patiently_until(lambda: "1 FAIL, 2 PASS" in str(board()))
        assert site.watch_once()["message"] == "3 unchanged"
        validations = {"name": {"any_": ["validate-checkpoint"]}}
        runs = site.post("/flow_runs/filter", deployments=validations, sort="START_TIME_ASC")
        assert [(run["parameters"]["model"].partition("@")[0], run["state"]["message"][:4]) for run in runs] == [
            (f"{s3.url}/exports/{name}", verdict) for name, verdict in VERDICTS.items()
        ]

        with browser() as page:
            [only] = board()
            page.goto(f"{site.url}/v2/artifacts/artifact/{only['id']}")
            expect(page.get_by_role("row", name="step-100")).to_contain_text("PASS")
            page.goto(page.get_by_role("link", name="The series").get_attribute("href"))
            expect(page.get_by_alt_text("chart")).to_have_js_property("naturalWidth", 690)
            rows = page.get_by_role("row").filter(has_text="step-")
            expect(rows.locator("td:first-child")).to_have_text(list(VERDICTS))
            expect(rows.locator("td:nth-child(2)")).to_contain_text(list(VERDICTS.values()))
            assert 19 < float(rows.first.locator("td").nth(3).inner_text()) < 22  # NVFP4's SQNR

            assert rows.nth(1).get_by_role("link").get_attribute("href") == f"{site.url}/runs/flow-run/{runs[1]['id']}"
            page.goto(f"{site.url}/v2/runs/flow-run/{runs[1]['id']}?tab=Artifacts")
            page.get_by_role("link", name="report.html").click()  # its card
            page.goto(page.get_by_role("link", name="Open report.html").get_attribute("href"))
            expect(page.locator("#projections tbody tr").first).to_contain_text(CULPRIT)
