import math
from itertools import pairwise
from xml.etree.ElementTree import fromstring

import pytest

from layerproof.report.charts.drift import drift_chart
from layerproof.report.charts.heat_map import RAMP, STATES
from layerproof.report.charts.svg import WIDTH, serialised
from layerproof.report.details import LayerDrift
from layerproof.report.document import Picture
from layerproof.report.ranking import MAPPED_KINDS
from layerproof.report.sections.projections import heat_maps
from layerproof.stages.structure.targets.fusion import FUSED_SCALE_MISMATCH
from tests.support.reports import finding, report_of, row, stage

EXPERT = "mlp.experts.up_proj"


def maps(rows, findings=(), *earlier):
    """For each heat map, by the first word of its title, the fill of each cell by its tooltip."""
    section = heat_maps(report_of(*earlier, stage("projections", projections=rows, findings=findings)))
    pictures = [block.svg for block in section.blocks if isinstance(block, Picture)]
    for picture in pictures:
        assert_within_its_frame(picture)
    return {
        picture.get("aria-label").split()[0]: {
            cell.find("title").text: cell.get("fill") for cell in picture.findall("rect[title]")
        }
        for picture in pictures
    }


def assert_within_its_frame(picture):
    for element in fromstring(serialised(picture)):
        x, y, width, height = (float(element.get(name, 0)) for name in ("x", "y", "width", "height"))
        assert 0 <= x <= x + width <= WIDTH
        assert 0 <= y <= y + height <= float(picture.get("height"))


def test_each_map_shows_the_expert_that_is_worst_by_its_own_measure():
    others = [row(1, sqnr_db=1.0, name=f"worse.{index}") for index in range(200)]  # these fill the overall worst
    experts = [row(0, EXPERT, index, sqnr_db=20.0, weight_amax=0.5) for index in range(5)]
    experts[1].sqnr_db, experts[2].kernel_allowance_used, experts[3].weight_amax = 15.0, 0.5, 50.0
    drawn = maps(experts + others)
    assert drawn["SQNR"]["model.layers.0.mlp.experts.1.up_proj: 15.0"] == RAMP[3].fill
    assert drawn["Share"]["model.layers.0.mlp.experts.2.up_proj: 50%"] == RAMP[2].fill
    assert drawn["Largest"]["model.layers.0.mlp.experts.3.up_proj: 50"] == RAMP[5].fill


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_nan_is_never_blank_nor_hidden_by_a_number(position):
    experts = [row(0, EXPERT, index, sqnr_db=math.nan if index == position else -3.0) for index in range(3)]
    assert list(maps([*experts, row(1, EXPERT, 0)])["SQNR"].values()) == [
        STATES["NaN"].fill,
        STATES["not measured"].fill,
    ]


def test_an_exact_match_is_the_best_and_an_infinite_error_the_worst():
    drawn = maps([row(0, sqnr_db=math.inf), row(1, sqnr_db=-math.inf)])
    assert list(drawn["SQNR"].values()) == [RAMP[0].fill, RAMP[-1].fill]


def test_a_fault_is_marked_by_its_severity_on_the_maps_of_what_is_to_blame():
    figures = {"sqnr_db": 20.0, "kernel_allowance_used": 0.3}
    rows = [
        row(0, EXPERT, 0, faults=["dead-expert", "zeroed-rows"], **figures),
        row(0, EXPERT, 1, faults=["nan-block-scale"], **figures),
        row(1, EXPERT, 0, faults=["dead-expert"], **figures),
        row(2, EXPERT, 0, faults=["kernel-mismatch"], **figures),
        row(3, EXPERT, 0, faults=["ignored-in-the-config"], **figures),
    ]
    findings = [finding(), finding("dead-expert", "warning"), finding("kernel-mismatch", blame="kernel")]
    error, warning, healthy = STATES["error"].fill, STATES["warning"].fill, RAMP[1].fill
    drawn = maps(rows, findings)
    assert list(drawn["SQNR"].values()) == [error, warning, healthy, healthy]
    assert list(drawn["Share"].values()) == [healthy, healthy, error, healthy]


def test_a_fault_of_the_structure_is_marked_also_where_its_finding_only_counts_it():
    rows = [row(layer, sqnr_db=20.0) for layer in range(30)]
    found = FUSED_SCALE_MISMATCH.at("They differ.", [each.name for each in rows[:-1]])
    drawn = maps(rows, (), stage("structure", findings=[found]))
    assert list(drawn["SQNR"].values()) == [STATES["error"].fill] * 29 + [RAMP[1].fill]


def test_a_bf16_model_with_no_source_still_has_a_map():
    assert list(maps([row(format="plain", weight_amax=0.4)])) == ["Largest"]


def test_very_many_layers_or_kinds_keep_the_map_small_and_the_fault_in_it():
    rows = [row(layer * 1000, sqnr_db=20.0) for layer in range(700)]
    rows += [row(0, f"{'long' * 30}.{kind}", sqnr_db=20.0) for kind in range(300)]
    rows[699].faults = rows[-1].faults = ["nan-block-scale"]
    cells = maps(rows, [finding()])["SQNR"]
    assert len(cells) <= 128 + MAPPED_KINDS
    assert list(cells.values()).count(STATES["error"].fill) == 2


def test_the_ramp_darkens_at_every_step_so_that_it_needs_no_colour_vision():
    def luminance(fill):
        channels = (int(fill[start : start + 2], 16) / 255 for start in (1, 3, 5))
        return sum(weight * c**2.2 for weight, c in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    steps = [luminance(paint.fill) for paint in RAMP]
    assert all(darker < 0.9 * lighter for lighter, darker in pairwise(steps))


@pytest.mark.parametrize("value", [0.0, 1e-9, 0.05, 37.0, 3e38, math.inf, math.nan])
def test_the_drift_chart_holds_any_figure(value):
    layers = [LayerDrift(layer=0, own_error=0.0, drift=0.0), LayerDrift(layer=1, own_error=value, drift=value)]
    picture = drift_chart(layers)
    assert_within_its_frame(picture)
    assert "nan" not in picture.find("polyline").get("points")
    assert ("NaN or infinite" in serialised(picture)) == (not math.isfinite(value))
