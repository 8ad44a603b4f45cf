"""`--source auto`, and the not-checked line that points to it."""

import pytest

from layerproof.cli.app import run
from layerproof.core.errors import UsageError
from layerproof.report.files import load_report
from layerproof.service.watcher.snapshot import source_snapshot, take_snapshot, why_absent
from layerproof.settings import Settings
from layerproof.sources import locate
from layerproof.stages.fetch import resolve
from tests.support.checkpoints import CHECKPOINTS
from tests.support.fake_hub import files_in
from tests.support.storage import tiny_files, write_files

AUTO = Settings(source="auto")


def card(metadata):
    return {"README.md": f"---\nlicense: mit\n{metadata}\n---\n# A model\nbase_model: acme/in-the-text\n".encode()}


@pytest.mark.parametrize(
    "files",
    [
        card("base_model: acme/base"),
        card("base_model:\n- acme/base\nbase_model_relation: quantized"),
        {"README.md": b"\xef\xbb\xbf---\r\nbase_model: [acme/base, 'acme/base']\r\n---\r\n\xff"},
    ],
    ids=["a string", "a list", "from Windows"],
)
def test_auto_is_the_cards_repo_even_if_a_folder_has_its_name(files, fake_hub, tmp_path, monkeypatch):
    commit = fake_hub.push("acme/base", tiny_files())
    fake_hub.push("acme/export", tiny_files() | files)
    monkeypatch.chdir(tmp_path)
    for decoy in ("acme/base", "auto"):
        write_files(tmp_path / decoy, tiny_files())
    for model in ("acme/export", str(write_files(tmp_path / "export", tiny_files() | files))):
        source = resolve(model, AUTO).source
        assert (source.id, source.revision, source.folder) == ("acme/base", commit, None)
        snapshot = take_snapshot(locate(model))
        assert source_snapshot("auto", snapshot).model == f"acme/base@{commit}"
        assert why_absent("auto", snapshot) is None


NO_REPOS = ("/etc", "../base", "./base", "~/base", "s3://bucket/base", "file:///base", "hf://acme/base", "acme/base@v2")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({}, "there is no README.md"),
        ({"README.md": b"base_model: acme/base"}, "names no base_model"),
        (card("base_model:"), "names no base_model"),
        (card("base_model: {acme: base}"), "names no base_model"),
        (card("base_model: [acme/a, acme/b]"), "2 base models.*acme/a.*acme/b"),
        (card("base_model: acme/base\nbase_model_relation: finetune"), "as finetune, not quantized"),
        (card("base_model: [acme/base"), "not valid YAML"),
        (card("notes: " + "x" * 2**18), "bytes of metadata"),
        *((card(f"base_model: {name}"), "not the org/name of a hub repo") for name in NO_REPOS),
    ],
)
def test_a_card_without_one_repo_is_refused_and_nothing_is_asked_for(files, said, fake_hub, tmp_path):
    model = str(write_files(tmp_path, tiny_files() | files))
    with pytest.raises(UsageError, match=f"--source: The model card.*{said}"):
        resolve(model, AUTO)
    assert resolve(model, Settings()).base_model is None
    assert not fake_hub.served


def test_a_model_is_not_its_own_source(fake_hub):
    fake_hub.push("acme/export", tiny_files() | card("base_model: ACME/export"))
    with pytest.raises(UsageError, match="the model itself"):
        resolve("acme/export", AUTO)


def test_a_run_without_a_source_names_the_base_model_and_auto_then_uses_it(fake_hub, tmp_path):
    fake_hub.push("acme/base", CHECKPOINTS / "llama-bf16")
    fake_hub.push("acme/export", files_in(CHECKPOINTS / "llama-ct") | card("base_model: acme/base"))

    def inspected(*flags):
        assert run(["inspect", "acme/export", "--out", str(tmp_path), *flags]) == 0
        report = load_report(tmp_path)
        return report.source and report.source.id, any("auto for acme/base" in each.why for each in report.not_checked)

    assert inspected() == (None, True)
    assert inspected("--source", "auto") == ("acme/base", False)
