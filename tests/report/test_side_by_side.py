import math
import re

import numpy as np
import pytest

from layerproof.cli.app import run
from layerproof.core.identity import ModelIdentity
from layerproof.report.comparison.side_by_side import side_by_side
from layerproof.report.comparison.standings import contrasts
from layerproof.report.figures import ways_of
from layerproof.report.files import write_files
from tests.report.test_schema import FORMAT_1
from tests.support.reports import HOSTILE, MODEL, report_of, stage

HARDNESS = np.random.default_rng(0).lognormal(-2, 1, 32)  # of each run of tokens, for every export


def way(kl, name="weights only", **fields):
    figures = {"mean_kl": float(kl.mean()), "mean_kl_se": float(kl.std(ddof=1) / len(kl) ** 0.5), "run_kl": kl.tolist()}
    return {"name": name, "top1_agreement": 0.9, "top1_agreement_se": 0.01} | figures | fields


def measured(name, *ways, source=MODEL, **metrics):
    metrics = {"tokens": 1024, "context": 1024, "tokens_digest": "a", "ways": list(ways)} | metrics
    structure = stage("structure", metrics={"bytes": 2 * 10**9, "weights": {"plain": 1, "nvfp4": 1}})
    return report_of(structure, stage("quality", metrics=metrics), model=ModelIdentity(id=name), source=source)


def shown(*reports):
    return "\n".join(line.plain for line in side_by_side(reports, 200))


def rankings(text):
    tables = re.findall(r"^(\S.*):\n((?: .*\n?)+)", text, re.MULTILINE)
    return {title: re.findall(r"^  \d  (\S+)", rows, re.MULTILINE) for title, rows in tables}


def test_pairing_finds_a_difference_that_each_runs_own_error_hides():
    text = shown(measured("a/worse", way(HARDNESS * 1.05)), measured("a/best", way(HARDNESS)))
    assert rankings(text) == {"weights only": ["a/best", "a/worse"]}
    assert re.search(r"KL against 1: \+.* \(real\)", text)
    unpaired = shown(measured("a/worse", way(HARDNESS * 1.05, run_kl=[])), measured("a/best", way(HARDNESS)))
    assert re.search(r"KL against 1: \+.* \(within the error, unpaired\)", unpaired)


def test_chance_is_called_real_about_one_time_in_twenty():
    noise = np.random.default_rng(1)
    ways = [ways_of(measured("a/b", way(HARDNESS * noise.normal(1, 0.1, 32))))[0] for _ in range(600)]
    readings = [contrasts(*pair)[0].reading for pair in zip(ways[::2], ways[1::2], strict=True)]
    assert 0.01 < readings.count("real") / len(readings) < 0.08


def test_a_few_runs_of_tokens_decide_nothing():
    assert "too few tokens" in shown(measured("a/a", way(HARDNESS[:2])), measured("a/b", way(HARDNESS[:2] + 1)))


def test_each_export_is_ranked_as_it_is_served_and_one_that_gives_nan_is_last():
    text = shown(
        measured("a/nan", way(HARDNESS, mean_kl=None, run_kl=[None] * 32)),
        measured("a/w4a4", way(HARDNESS), way(HARDNESS * 2, "NVFP4 activations")),
        measured("a/w4a16", way(HARDNESS * 1.5)),
    )
    assert list(rankings(text).items()) == [
        ("each as it is served", ["a/w4a16", "a/w4a4", "a/nan"]),
        ("weights only", ["a/w4a4", "a/w4a16", "a/nan"]),
    ]
    assert text.splitlines()[1].split() == ["PASS", "a/w4a16", "2.00", "GB", "nvfp4"]


def test_a_way_that_no_target_uses_does_not_lead():
    def on_hopper(name, weights, activations):
        unused = way(HARDNESS * activations, "NVFP4 activations", judged=False)
        return measured(name, way(HARDNESS * weights, targets=["vllm:h100"]), unused)

    assert list(rankings(shown(on_hopper("a/a", 2, 3), on_hopper("a/b", 1, 4))).items()) == [
        ("vllm:h100, weights only", ["a/b", "a/a"]),
        ("NVFP4 activations", ["a/a", "a/b"]),
    ]


@pytest.mark.parametrize(
    ("unlike", "said"),
    [
        ({"source": MODEL.model_copy(update={"fingerprint": "b"})}, "different sources"),
        ({"context": 256}, "different context lengths"),
        ({"tokens_digest": "b"}, "different texts"),
    ],
)
def test_runs_that_are_not_comparable_are_not_ranked_together(unlike, said):
    odd = measured("a/odd", way(HARDNESS / 2), **unlike)
    first, second = shown(odd, measured("a/a", way(HARDNESS)), measured("a/b", way(HARDNESS * 2))).split("Not compar")
    assert rankings(first) == {"weights only": ["a/a", "a/b"]}
    assert said in second
    assert rankings(second) == {"weights only": ["a/odd"]}


@pytest.mark.parametrize("text", HOSTILE)
def test_hostile_text_cannot_steer_the_terminal(text):
    reports = [measured(text, way(HARDNESS, text + end), source=ModelIdentity(id=text)) for end in "ab"]
    assert all(line.plain.isprintable() for line in side_by_side(reports, 80))


def test_diff_takes_many_runs_of_either_release_and_runs_with_no_figures(tmp_path, capsys):
    write_files(measured("a/new", way(HARDNESS, mean_kl=math.inf)), tmp_path / "new")
    write_files(report_of(stage("structure")), tmp_path / "bare")
    assert run(["diff", *map(str, (FORMAT_1, tmp_path / "new", FORMAT_1, tmp_path / "bare"))]) == 0
    text = capsys.readouterr().out
    assert "KL against 1: +0 ± 0.00072 (within the error, unpaired)" in text
    assert "Not comparable" in text
    assert "No KL divergence for org/model" in text
