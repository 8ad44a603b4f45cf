"""Real runs as people see them: in the Prefect UI and in report.html."""

import math
import os
import socket
import subprocess
import sys

import pytest

from layerproof.cli.app import run
from layerproof.report.files import load_report, write_files
from layerproof.report.headline import headline, model_key
from layerproof.report.markdown import pages
from tests.support.browser import CHROMIUM, CULPRIT, browser, expect, plant_nan_scale
from tests.support.checkpoints import copy_of, source_of
from tests.support.prefect_server import prefect_api_url, prefect_server  # noqa: F401
from tests.support.reports import HOSTILE, report_of, report_saying, row, stage

pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")]

ALL_HOSTILE = " ".join([*(text.values[0] for text in HOSTILE), "https://x.invalid www.x.invalid x@x.invalid"])

# The shared server has only the API, so Prefect's UI is served beside it.
UI_SERVER = """
import socket, sys, uvicorn
from prefect.server.api.server import create_ui_app
config = uvicorn.Config(create_ui_app(ephemeral=False), log_level="error")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""


@pytest.fixture
def prefect_ui(prefect_api_url, tmp_path):  # noqa: F811
    settings = {
        "PREFECT_HOME": str(tmp_path / "ui-home"),
        "PREFECT_UI_API_URL": prefect_api_url,
        "PREFECT_UI_STATIC_DIRECTORY": str(tmp_path / "ui"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", UI_SERVER, str(listener.fileno())]
        with subprocess.Popen(command, env=os.environ | settings, pass_fds=[listener.fileno()]) as server:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            server.kill()


def test_a_passing_and_a_failing_run_in_the_prefect_ui_and_in_report_html(prefect_ui, prefect_server, tmp_path):  # noqa: F811
    from prefect.client.schemas.actions import ArtifactCreate
    from prefect.client.schemas.filters import ArtifactFilter
    from prefect.client.schemas.sorting import ArtifactSort

    model = copy_of("llama-modelopt", tmp_path)
    command = ["validate", model, "--stages", "projections", "--source", source_of(model.name), "--device", "cpu"]
    assert run([*map(str, command), "--out", str(tmp_path / "pass")]) == 0
    plant_nan_scale(model)
    assert run([*map(str, command), "--out", str(tmp_path / "fail")]) == 1

    def artifacts(section):
        """One key holds both runs' artifacts, which is how Prefect shows a history."""
        key = f"{model_key(load_report(tmp_path / 'pass').model.id)}-{section}"
        found = prefect_server.read_artifacts(
            artifact_filter=ArtifactFilter(key={"any_": [key]}), sort=ArtifactSort.CREATED_DESC
        )
        return dict(zip(("fail", "pass"), found, strict=True))

    with browser() as page:
        for verdict, summary in artifacts("summary").items():
            page.goto(f"{prefect_ui}/v2/runs/flow-run/{summary.flow_run_id}?tab=Artifacts")
            page.get_by_role("link", name=f"{verdict.upper()}: ").click()  # the summary's card
            expect(page.get_by_text(headline(load_report(tmp_path / verdict)))).to_be_visible()  # the state's message
            expect(page.get_by_role("heading", name=verdict.upper()).first).to_be_visible()
            expect(page.get_by_role("cell", name="lowest SQNR")).to_be_visible()
            assert (CULPRIT in page.locator(".prose", has_text="Stages").inner_text()) == (verdict == "fail")

            page.goto((tmp_path / verdict / "report.html").as_uri())
            expect(page.get_by_role("heading").first).to_contain_text(verdict.upper())
            expect(page.locator("#heat-maps svg")).to_have_count(3)
            expect(page.get_by_text("Since the last pass")).to_have_count(int(verdict == "fail"))
            if verdict == "fail":
                expect(page.locator("#projections tbody tr").first).to_contain_text(CULPRIT)

        page.goto(f"{prefect_ui}/v2/artifacts/artifact/{artifacts('heat-maps')['fail'].id}")
        expect(page.get_by_alt_text("chart")).to_have_count(3)
        for image in page.get_by_alt_text("chart").all():
            expect(image).to_have_js_property("naturalWidth", 690)

        # Prefect's own markdown renderer, which also links bare addresses, makes nothing of hostile text.
        markdown = "\n".join(made.markdown for made in pages(report_saying(ALL_HOSTILE)))
        hostile = prefect_server.create_artifact(ArtifactCreate(key="hostile", type="markdown", data=markdown))
        page.goto(f"{prefect_ui}/v2/artifacts/artifact/{hostile.id}")
        expect(page.get_by_alt_text("chart")).to_have_count(3)
        assert page.locator(".prose :is(a, script, h1, em, del, img:not([alt=chart]))").count() == 0


def test_report_html_sorts_by_value_needs_no_other_file_and_runs_no_name(tmp_path):
    figures = [9.0, None, math.inf, 20.0, math.nan, -3.0]
    rows = [row(layer * 4, sqnr_db=sqnr) for layer, sqnr in enumerate(figures)]
    write_files(report_of(stage("projections", projections=rows)), tmp_path / "plain")
    write_files(report_saying(ALL_HOSTILE), tmp_path / "hostile")

    with browser() as page:
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        addresses = [(tmp_path / name / "report.html").as_uri() for name in ("plain", "hostile")]

        def sorted_by(heading, column):
            page.locator("#projections").get_by_role("button", name=heading).click()
            return page.locator(f"#projections td:nth-child({column})").all_text_contents()

        page.goto(addresses[0])
        assert sorted_by("SQNR", 2) == ["NaN", "-3.0", "9.0", "20.0", "exact", ""]
        assert sorted_by("SQNR", 2) == ["NaN", "exact", "20.0", "9.0", "-3.0", ""]
        assert sorted_by("projection", 1) == [each.name for each in rows]

        page.goto(addresses[1])
        assert page.title().startswith("FAIL </title>")
        assert page.locator("main img, main script, main a").count() == 0
        assert (requests, complaints) == (addresses, [])

        page.set_viewport_size({"width": 360, "height": 740})  # a phone
        for address in addresses:
            page.goto(address)
            page.evaluate("document.querySelectorAll('details').forEach(folded => folded.open = true)")
            overflows = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).length"
            assert page.locator("html, .table").evaluate_all(overflows) == 0
