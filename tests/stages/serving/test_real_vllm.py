"""The stage against vLLM itself, serving the tiny checkpoints. benchmarks/serving.py has a real model."""

import json
import shutil

import pytest

from layerproof.checkpoint.opening import open_folder
from layerproof.cli.app import run
from layerproof.core.errors import CannotRunError
from layerproof.settings import Settings
from layerproof.stages import serving
from layerproof.stages.context import Context
from layerproof.stages.serving.clients.vllm import VllmClient
from layerproof.stages.serving.connection import KEY_VARIABLE
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.site import children_running
from tests.support.streaming import reconfigure
from tests.support.vllm import NEEDS_VLLM, SERVE, VLLM, served, with_unshared_scales, with_yarn

pytestmark = NEEDS_VLLM

MODEL, KEY = CHECKPOINTS / "llama-ct", "must-not-leak"
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant: "


def checked(model, url, seed=0, **settings):
    checkpoint, own = open_folder(model), {"endpoint": url, "seed": seed, "tokens": 1000} | settings.pop("serving", {})
    context = Context(Settings(device="cpu", serving=own, **settings), checkpoint=checkpoint, shards=checkpoint)
    return serving.run(context)[0]


def only_finding(outcome):
    (finding,) = outcome.findings
    assert (finding.severity, finding.blame, outcome.unfinished) == ("error", "engine", None)
    return finding


@pytest.fixture(scope="class")
def model(tmp_path_factory):
    folder = copy_of(MODEL.name, tmp_path_factory.mktemp("served"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="class")
def url(model):
    with served(model, "--api-key", KEY) as url:
        yield url


class TestWeightsOnly:
    @pytest.fixture(autouse=True)
    def key(self, monkeypatch):
        monkeypatch.setenv(KEY_VARIABLE, KEY)

    @pytest.mark.parametrize("seed", range(3))
    def test_it_passes(self, model, url, seed):
        outcome = checked(model, url, seed)
        assert (outcome.findings, outcome.unfinished) == ([], None)
        assert (outcome.metrics.served_with, outcome.metrics.passes) == ("weights only", 2)
        assert not any("template" in each.what for each in outcome.not_checked)

    def test_it_says_nothing_of_blackwell(self, model, url):
        assert "serving as vllm:b200:tp1" in [
            each.what for each in checked(model, url, targets="vllm:b200").not_checked
        ]

    def test_another_export_is_named(self, model, url):
        finding = only_finding(checked(CHECKPOINTS / "llama-ct-gptq", url))
        assert finding.rule == "server-has-another-checkpoint" and str(model) in finding.message

    def test_another_template_is_found(self, model, url, tmp_path):
        other = shutil.copytree(model, tmp_path / "other")
        (other / "chat_template.jinja").write_text(TEMPLATE.replace(": ", ":"))
        assert only_finding(checked(other, url)).rule == "server-template-differs"

    def test_another_tokenizer_is_found(self, model, url, tmp_path):
        other = reconfigure(shutil.copytree(model, tmp_path / "other"), "tokenizer.json", normalizer={"type": "NFKC"})
        assert only_finding(checked(other, url)).rule == "server-tokenizer-differs"

    def test_a_stop_token_that_the_server_lacks_is_found(self, model, url, tmp_path):
        space = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]["\u0120"]  # which it surely writes
        other = reconfigure(shutil.copytree(model, tmp_path / "other"), "generation_config.json", eos_token_id=[space])
        assert only_finding(checked(other, url)).rule == "server-stops-differ"

    def test_too_many_logprobs_or_a_wrong_key_leave_it_unfinished(self, model, url, monkeypatch):
        assert "--max-logprobs" in checked(model, url, serving={"top_logprobs": 21}).unfinished
        monkeypatch.setenv(KEY_VARIABLE, "another")
        with pytest.raises(CannotRunError, match="refuses the key"):
            checked(model, url)

    def test_the_command_reports_it_and_never_the_key(self, model, url, tmp_path, home, capfd, prefect_api_url):
        flags = ["--stages", "structure", "--device", "cpu", "--endpoint", f"{url}/v1", "--out", str(tmp_path)]
        assert run(["validate", str(model), *flags]) == 0
        assert "smallest_visible_kl" in (tmp_path / "report.html").read_text()
        written = [file.read_bytes() for top in (tmp_path, home) for file in top.rglob("*") if file.is_file()]
        assert not any(KEY.encode() in content for content in [*written, "".join(capfd.readouterr()).encode()])


def test_quantised_activations_pass_only_where_they_are_called_for():
    with served(MODEL, card="b200") as url:
        for seed in range(3):
            outcome = checked(MODEL, url, seed)
            assert (outcome.findings, outcome.metrics.served_with) == ([], "NVFP4 activations")
        assert only_finding(checked(MODEL, url, targets="vllm:h100")).rule == "server-quantises-activations"
        assert "activations quantised to NVFP4" in only_finding(checked(CHECKPOINTS / "llama-ct-a16", url)).message
        only_finding(checked(CHECKPOINTS / "llama-ct-gptq", url))  # another export does not hide in their noise


def test_unshared_fused_scales_are_named(tmp_path):
    model = with_unshared_scales(CHECKPOINTS / "llama-modelopt", tmp_path / "unshared")
    with served(model) as url:
        assert only_finding(checked(model, url)).rule == "server-merges-fused-scales"


def test_yarn_is_named():
    with served(MODEL, *with_yarn(MODEL)) as url:
        finding = only_finding(checked(MODEL, url))
    assert finding.rule == "server-rope-differs" and "YaRN rope scaling by 4 from 1,024" in finding.message


def test_an_fp8_kv_cache_is_named_whether_or_not_the_server_tells_of_it(monkeypatch):
    with served(MODEL, "--kv-cache-dtype", "fp8") as url:
        for tells in (True, False):
            finding = only_finding(checked(MODEL, url))
            assert (finding.rule, "The server says" in finding.message) == ("server-quantises-kv-cache", tells)
            assert checked(MODEL, url, serving={"kv_cache_dtype": "fp8"}).findings == []
            monkeypatch.setattr(VllmClient, "kv_cache_dtype", lambda self: None)


def test_a_command_serves_a_mixture_of_experts_and_is_stopped():
    model, command = CHECKPOINTS / "qwen3-moe-modelopt", [str(SERVE), str(VLLM), "{model}", "--port", "{port}"]
    outcome = checked(model, None, serving={"command": command})
    assert (outcome.findings, outcome.unfinished, outcome.metrics.server) == ([], None, "vLLM 0.35.0")
    assert children_running(str(model)) == []
