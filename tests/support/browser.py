"""Chromium, for the tests of pages. Without Playwright, a module that imports this is skipped."""

import re
import shutil
from contextlib import contextmanager

import pytest

from layerproof.checkpoint.opening import open_folder

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
NO_WEBGL = ["--disable-gpu", "--disable-software-rasterizer"]  # emulated, the timeline of a run takes a whole core
ELSEWHERE = re.compile(r"^(?!file:|http://127\.0\.0\.1:\d+/)")
PATIENCE_MS = 120_000
CULPRIT = "model.layers.1.mlp.down_proj"


@contextmanager
def browser():
    """A page that reaches only loopback and files. No fixture: a flow cannot start under Playwright's event loop."""
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=CHROMIUM, args=[*QUIET, *NO_WEBGL])
        context = chromium.new_context(viewport={"width": 1280, "height": 900}, service_workers="block")
        context.route(ELSEWHERE, lambda route: route.abort())
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()


def plant_nan_scale(folder):
    scales = open_folder(folder).weights[CULPRIT].scales
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(scales.offset)
        file.write(b"\x7f")
