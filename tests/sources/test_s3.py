"""Checkpoints on a real S3 server."""

import json
import logging
import subprocess
import sys
import threading

import pytest

from layerproof.cli.diff import diff
from layerproof.core.errors import CannotRunError, TransientError, UsageError
from layerproof.core.stages import CHECK_STAGES
from layerproof.pipeline import commands
from layerproof.pipeline.run import Run
from layerproof.report.history import keep
from layerproof.settings import Settings
from layerproof.sources.protocol import ChangedError
from layerproof.sources.s3 import CHUNK_BYTES
from layerproof.stages.context import Context
from layerproof.stages.fetch import resolve
from layerproof.store.downloads import PARTIAL, download
from layerproof.store.pruning import inventory
from tests.support.checkpoints import CHECKPOINTS
from tests.support.fake_hub import files_in
from tests.support.s3 import KEY_ID, LISTER_KEY_ID, SECRET
from tests.support.storage import (
    DELETING,
    FIRST,
    INDEX,
    LAYER_1,
    SECOND,
    Raw,
    addressed_by,
    encode,
    fetched,
    flip_bit,
    in_shards,
    sharded,
    tiny_files,
    tiny_tensors,
    with_one_bit_changed,
)
from tests.support.waiting import until

pytestmark = pytest.mark.slow

LLAMA = files_in(CHECKPOINTS / "llama-ct")
LARGE = {"model.norm.weight": Raw("U8", (3 * CHUNK_BYTES,), bytes(range(251)).ljust(256) * (3 * CHUNK_BYTES // 256))}
LARGE_FILES = {"model.safetensors": encode(LARGE), "config.json": b"{}"}
RETRAINED = with_one_bit_changed(tiny_tensors(), LAYER_1)


def test_inspect_reads_ranges_and_stores_nothing(s3, s3_proxy):
    report = commands.inspect(s3.upload("llama", LLAMA), Settings())
    local = commands.inspect(str(CHECKPOINTS / "llama-ct"), Settings())
    assert (report.verdict, report.findings, report.model.id) == ("pass", local.findings, f"{s3.url}/llama")
    assert s3_proxy.served < len(LLAMA["model.safetensors"]) / 2
    assert inventory() == []


def test_a_broken_checkpoint_fails(s3):
    report = commands.inspect(
        s3.upload("cut", LLAMA | {"model.safetensors": LLAMA["model.safetensors"][:-9]}), Settings()
    )
    assert report.verdict == "fail"


@pytest.mark.parametrize("prefix", ["step-1", "last.ckpt", "a b/é+%20=&?#[*]"])
def test_only_the_checkpoint_is_downloaded(s3, prefix):
    s3.put(f"{prefix}/", b"")
    s3.put(f"{prefix}/logs/", b"")
    s3.upload(f"{prefix}0", {"other.safetensors": b"x"})
    url = s3.upload(
        prefix, tiny_files() | {"optimizer.pt": b"x", "old/model.safetensors": b"x", ".hidden.safetensors": b"x"}
    )
    outcome, checkpoint = fetched(url)
    assert (outcome.findings, addressed_by(checkpoint)) == ([], tiny_tensors())
    assert checkpoint.files.sizes.keys() == tiny_files().keys()


def test_listings_page(s3):
    s3.upload("model", {f"a-{number}.log": b"" for number in range(1001)})
    assert addressed_by(fetched(s3.upload("model", tiny_files()))[1]) == tiny_tensors()


def test_the_index_may_name_files_in_a_subfolder(s3):
    files = tiny_files()
    files |= {f"part/{SECOND}": files.pop(SECOND), INDEX: files[INDEX].replace(b'"model-00002', b'"part/model-00002')}
    assert addressed_by(fetched(s3.upload("model", files))[1]) == tiny_tensors()


def test_a_key_cannot_lead_out_of_the_download(s3, s3_proxy, home):
    """SeaweedFS stores no key with `..`, as S3 does, so the listing is rewritten."""
    index = json.dumps({"weight_map": {"a": FIRST, "b": "../../x.safetensors"}}).encode()
    url = s3.upload("model", tiny_files() | {INDEX: index, "AAAAAAx.safetensors": b"x", "logs/a": b""})
    s3_proxy.edit = lambda path, response, body: body.replace(b"AAAAAA", b"../../")
    assert [damage.kind.name for damage in fetched(url)[1].damage] == ["OUTSIDE"]
    assert not list(home.rglob("x.safetensors"))


def test_a_download_is_reused_until_it_is_damaged_or_replaced(s3):
    url = s3.upload("model", tiny_files())
    _, first = fetched(url)
    s3.put("model/trainer_state.json", b"{}")
    assert fetched(url)[0].metrics.downloaded_bytes == 0

    flip_bit(first.folder / FIRST)
    outcome, mended = fetched(url)
    assert (outcome.metrics.downloaded_bytes, addressed_by(mended)) == (len(tiny_files()[FIRST]), tiny_tensors())

    s3.put_in_parts(f"model/{SECOND}", tiny_files(RETRAINED)[SECOND])
    outcome, second = fetched(url)
    assert (outcome.metrics.downloaded_bytes, addressed_by(second)) == (len(tiny_files()[SECOND]), RETRAINED)
    assert fetched(url)[0].metrics.downloaded_bytes == 0
    with pytest.raises(ChangedError):
        fetched(f"{url}@{first.revision}")


def test_delete_original_frees_the_download_and_leaves_the_bucket(s3):
    url = s3.upload("model", tiny_files())
    outcome, shards = sharded(url, **DELETING)
    assert (outcome.findings, in_shards(shards)) == ([], tiny_tensors())
    outcome, checkpoint = fetched(url)
    assert (outcome.metrics.downloaded_bytes, addressed_by(checkpoint)) == (0, tiny_tensors())
    assert not (checkpoint.folder / FIRST).exists()
    assert {(item.kind, item.model, item.sole_copy) for item in inventory()} == {
        ("download", url, True),
        ("shards", url, True),
    }


def test_a_broken_connection_resumes(s3, s3_proxy):
    s3_proxy.edit = lambda path, response, body: body[: CHUNK_BYTES + 5]
    assert addressed_by(fetched(s3.upload("model", LARGE_FILES))[1]) == LARGE
    s3_proxy.edit = lambda path, response, body: body if "?" in path else b""
    with pytest.raises(TransientError, match="broke off"):
        fetched(s3.upload("other", LARGE_FILES))


@pytest.mark.parametrize("damaged", [False, True])
def test_a_killed_download_resumes_unless_its_part_is_damaged(s3, s3_proxy, home, damaged):
    url, killed = s3.upload("model", LARGE_FILES), threading.Event()
    s3_proxy.edit = lambda path, response, body: body[: 2 * CHUNK_BYTES]
    s3_proxy.after = lambda path: path.endswith(".safetensors") and killed.wait()
    run = subprocess.Popen([sys.executable, "-c", f"from tests.support.storage import fetched; fetched({url!r})"])
    try:
        [partial] = until(lambda: list(home.glob(f"downloads/*/{PARTIAL}/model.safetensors")))
        until(lambda: partial.stat().st_size == 2 * CHUNK_BYTES)
    finally:
        run.kill()
        run.wait()
        killed.set()
    if damaged:
        flip_bit(partial, 1000)
    s3_proxy.served, s3_proxy.edit = 0, lambda path, response, body: body
    assert addressed_by(fetched(url)[1]) == LARGE
    assert (s3_proxy.served > 3 * CHUNK_BYTES) == damaged


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_an_object_that_changes_before_it_is_read_is_not_read(s3, versioned, change):
    if versioned:
        s3.client.put_bucket_versioning(Bucket=s3.name, VersioningConfiguration={"Status": "Enabled"})
        s3.upload("model", tiny_files(tiny_tensors(seed=1)))
    url = s3.upload("model", tiny_files())
    origin = resolve(url, Settings()).model
    checkpoint = download(origin).checkpoint
    assert addressed_by(checkpoint) == tiny_tensors()
    (checkpoint.folder / SECOND).unlink()
    flip_bit(checkpoint.folder / FIRST)
    s3.put(f"model/{FIRST}", tiny_files(tiny_tensors(seed=2))[FIRST]) if change == "replaced" else s3.delete(
        f"model/{FIRST}"
    )
    with pytest.raises(ChangedError, match=FIRST):
        download(origin)


def test_a_store_that_ignores_if_match_or_ranges_is_found_out(s3, s3_proxy):
    url = s3.upload("model", tiny_files())
    for header, value, cause in [("ETag", '"another"', "has changed"), ("Content-Length", "1", "range")]:

        def edit(path, response, body, header=header, value=value):
            if "?" not in path:
                response.headers.replace_header(header, value)
            return body

        s3_proxy.edit = edit
        with pytest.raises(CannotRunError, match=cause):
            fetched(url)


@pytest.mark.parametrize("role", ["model", "source"])
@pytest.mark.parametrize("files", [LLAMA, LLAMA | {"tokenizer.json": b"{"}], ids=["healthy", "broken"])
def test_an_object_that_changes_after_it_was_read_leaves_no_verdict(s3, role, files):
    settings = Settings(source=s3.upload("source", LLAMA), stages=["fetch", "structure"], device="cpu")
    run = Run(CHECK_STAGES, settings)
    results = run.in_order(Context(settings, resolve(s3.upload("model", files), settings)))
    s3.put(f"{role}/README.md", b"no part of it")
    assert run.report(results).verdict == ("pass" if files is LLAMA else "fail")
    s3.put(f"{role}/config.json", b"{}")
    report = run.report(results)
    assert (report.verdict, report.findings) == ("incomplete", [])
    assert f"{s3.url}/{role} has changed" in report.unfinished[0].reason


def test_a_step_is_compared_with_the_last_pass_of_a_sibling(s3, capsys):
    first, second = (commands.inspect(s3.upload(f"run/step-{step}", LLAMA), Settings()) for step in (9, 10))
    keep(first, None)
    keep(second, None)
    assert first.changes is None and second.changes is not None
    assert diff(f"{s3.url}/run/step-9/", f"{s3.url}/run/step-10") == 0
    assert "step-9" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("path", "variables", "cause"),
    [
        ("-gone/model", {}, "has no bucket"),
        ("/run/mode", {}, "There is nothing under"),
        ("/run/model.gguf", {}, "GGUF format"),
        ("/run", {}, r"only in subfolders \(model\)"),
        ("/run/model", {"AWS_SECRET_ACCESS_KEY": f"{SECRET}!"}, r"refused the AWS credentials .*SignatureDoesNotMatch"),
        ("/run/model", {"AWS_ACCESS_KEY_ID": f"{KEY_ID}X"}, r"refused the AWS credentials .*InvalidAccessKeyId"),
        ("/run/model", {"AWS_ACCESS_KEY_ID": LISTER_KEY_ID}, "does not let these AWS credentials read"),
    ],
)
def test_a_refusal_names_its_cause_and_no_secret(s3, path, variables, cause, monkeypatch, caplog):
    s3.upload("run/model", tiny_files())
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with caplog.at_level(logging.DEBUG), pytest.raises(UsageError, match=cause) as refusal:
        commands.inspect(s3.url + path, Settings())
    assert not any(word in f"{refusal.value} {caplog.text}" for word in (SECRET, KEY_ID, LISTER_KEY_ID, "the hub"))


def test_a_profile_gives_the_credentials_and_the_endpoint(s3, s3_server, monkeypatch, tmp_path):
    settings = {name.lower(): value for name, value in s3_server.environment.items()}
    settings["endpoint_url"] = settings.pop("aws_endpoint_url")
    (tmp_path / "config").write_text("[profile team]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
    for name in s3_server.environment:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert addressed_by(fetched(s3.upload("model", tiny_files()))[1]) == tiny_tensors()
