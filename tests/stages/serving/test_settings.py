"""Where an address or a command may come from, and what they may hold."""

import pytest

from layerproof.cli.app import run
from layerproof.cli.flags import ValidateFlags
from layerproof.core.errors import UsageError
from layerproof.flows.trust import on_this_worker
from layerproof.pipeline.preflight import preflight
from layerproof.settings import Settings, load_settings
from layerproof.settings.loading import WORKER_CONFIG
from layerproof.stages.context import Context
from layerproof.stages.serving import skip_reason
from tests.support.checkpoints import CHECKPOINTS

URL, COMMAND = "http://127.0.0.1:1", "sh serve {model} --port {port}"


def test_it_is_skipped_without_a_server():
    assert "--endpoint" in skip_reason(Context(Settings()))
    for serving in ({"endpoint": URL}, {"command": COMMAND}):
        assert skip_reason(Context(Settings(serving=serving))) is None


@pytest.mark.parametrize("url", [URL, f"{URL}/", f"{URL}/v1", f" {URL}/v1/", f"{URL}/v1/chat/completions"])
def test_the_flag_adds_the_stage_and_takes_an_openai_base_url(url):
    settings = ValidateFlags(config="quick", endpoint=url).settings()
    assert (settings.stages, settings.serving.endpoint) == (["structure", "projections", "serving"], URL)


@pytest.mark.parametrize(
    "serving",
    [
        {"endpoint": "http://me:secret@127.0.0.1:1"},
        {"endpoint": "http://me:secret/x@127.0.0.1:1"},
        {"endpoint": f"{URL}?key=secret"},
        {"endpoint": "http://127.0.0.1:secret"},
        {"endpoint": "secret:8000"},
        {"command": f"{COMMAND} --api-key secret"},
        {"command": f"env VLLM_API_KEY=secret {COMMAND}"},
        {"command": "serve secret"},
    ],
)
def test_a_bad_url_or_command_is_refused_without_being_repeated(serving):
    with pytest.raises(UsageError, match=r"serving\.") as refused:
        load_settings(None, {"serving": serving})
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize("serving", [{"endpoint": URL}, {"command": COMMAND}])
def test_a_deployed_run_takes_them_only_from_the_workers_own_config(serving, tmp_path, monkeypatch):
    asked = Settings(serving=serving)
    with pytest.raises(UsageError, match="parameters may not set it"):
        on_this_worker(asked)
    (tmp_path / "worker.yaml").write_text(str({"serving": serving}))
    monkeypatch.setenv(WORKER_CONFIG, str(tmp_path / "worker.yaml"))
    assert on_this_worker(Settings()).serving == asked.serving
    with pytest.raises(UsageError, match="parameters may not set it"):
        on_this_worker(Settings(serving={"endpoint": "http://127.0.0.1:2"}))


@pytest.mark.slow
def test_trigger_does_not_send_an_endpoint(capsys):
    assert run(["trigger", str(CHECKPOINTS / "llama-ct"), "--endpoint", URL]) == 2
    assert "serving.endpoint names a server" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"stages": "serving"}, "Give --endpoint"),
        ({"serving": {"command": "no-such-engine {model} {port}"}}, "not a program"),
        ({"serving": {"command": COMMAND}, "storage": {"delete_original": True}}, "--delete-original"),
    ],
)
def test_what_could_not_work_is_refused_before_any_work(settings, words):
    with pytest.raises(UsageError, match=words):
        preflight(Settings(**settings))
