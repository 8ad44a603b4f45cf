"""What copying, cloning and merging do to files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load, save_file

from layerproof.checkpoint.header import LENGTH_BYTES
from layerproof.checkpoint.model import CONFIG, INDEX, SINGLE_FILE
from layerproof.report.rules import files as rules
from layerproof.selftest.fault import fault
from layerproof.selftest.specimen import SHARDS, Specimen


@fault(rules.TRUNCATED_FILE)
def shard_one_byte_short(specimen: Specimen) -> str:
    shard = _shard(specimen)
    shard.write_bytes(shard.read_bytes()[:-1])
    return shard.name


@fault(rules.TRUNCATED_FILE)
def shard_cut_inside_its_header(specimen: Specimen) -> str:
    shard = _shard(specimen)
    shard.write_bytes(shard.read_bytes()[:100])
    return shard.name


@fault(rules.MISSING_FILE)
def absent_shard(specimen: Specimen) -> str:
    shard = _shard(specimen)
    shard.unlink()
    return shard.name


@fault(rules.MISSING_FILE)
def absent_shard_and_index(specimen: Specimen) -> str:
    name = absent_shard.plant(specimen)
    (specimen.folder / INDEX).unlink()
    return name


@fault(rules.LFS_POINTER)
def shard_is_an_lfs_pointer(specimen: Specimen) -> str:
    shard = _shard(specimen)
    shard.write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize {shard.stat().st_size}\n"
    )
    return shard.name


@fault(rules.UNREADABLE_FILE)
def tokenizer_config_cut_short(specimen: Specimen) -> str:
    (specimen.folder / "tokenizer_config.json").write_text('{"eos_token": "')
    return "tokenizer_config.json"


@fault(rules.UNREADABLE_FILE)
def shard_is_an_error_page(specimen: Specimen) -> str:
    shard = _shard(specimen)
    shard.write_text("<html><body>502 Bad Gateway</body></html>")
    return shard.name


@fault(rules.UNREADABLE_FILE)
def config_is_not_json(specimen: Specimen) -> str:
    specimen.write()
    (specimen.folder / CONFIG).write_text(json.dumps(specimen.config)[:-1])
    return CONFIG


@fault(rules.BAD_OFFSETS)
def overlapping_tensors(specimen: Specimen) -> str:
    moved, onto = (f"{specimen.site(part)}.{specimen.codes}" for part in ("up_proj", "gate_proj"))
    _edit_header(specimen, lambda header: header[moved].update(data_offsets=header[onto]["data_offsets"]))
    return moved


@fault(rules.BAD_OFFSETS)
def bytes_after_the_last_tensor(specimen: Specimen) -> str:
    shard = _shard(specimen)
    shard.write_bytes(shard.read_bytes() + bytes(8))
    return shard.name


@fault(rules.INDEX_MISMATCH)
def index_names_the_wrong_shard(specimen: Specimen) -> str:
    index, name = specimen.write_shards(), f"{specimen.site()}.{specimen.codes}"
    specimen.write_index(index | {name: _other(index[name])})
    return name


@fault(rules.INDEX_MISMATCH)
def index_names_an_absent_tensor(specimen: Specimen) -> str:
    name = f"{specimen.site()}.{specimen.global_scale}"
    del specimen.tensors[name]
    specimen.write_index(specimen.write_shards() | {name: SHARDS[specimen.end]})
    return name


@fault(rules.INDEX_MISMATCH)
def index_omits_a_tensor(specimen: Specimen) -> str:
    index, name = specimen.write_shards(), f"{specimen.site()}.{specimen.scales}"
    del index[name]
    specimen.write_index(index)
    return name


@fault(rules.PATH_OUTSIDE_CHECKPOINT)
def index_points_outside(specimen: Specimen) -> str:
    index, shard = specimen.write_shards(), SHARDS[specimen.end]
    (specimen.folder / shard).rename(specimen.folder.parent / shard)
    specimen.write_index({name: f"../{file}" if file == shard else file for name, file in index.items()})
    return f"../{shard}"


@fault(rules.DUPLICATE_TENSOR)
def duplicate_with_other_bytes(specimen: Specimen) -> str:
    index, name = specimen.write_shards(), f"{specimen.site()}.{specimen.codes}"
    other, stale = specimen.folder / _other(index[name]), specimen.tensors[name].clone()
    stale[-1, -1] ^= 1
    save_file(load(other.read_bytes()) | {name: stale}, other)
    return name


@fault(rules.UNLISTED_FILE)
def stale_single_file_beside_the_shards(specimen: Specimen) -> str:
    specimen.write_shards()
    specimen.write()
    return SINGLE_FILE


def _shard(specimen: Specimen) -> Path:
    specimen.write_shards()
    return specimen.folder / SHARDS[specimen.end]


def _other(shard: str) -> str:
    return SHARDS[shard == SHARDS[0]]


def _edit_header(specimen: Specimen, edit: Callable[[dict[str, Any]], None]) -> None:
    specimen.write()
    path = specimen.folder / SINGLE_FILE
    content = path.read_bytes()
    data_start = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")
    header = json.loads(content[LENGTH_BYTES:data_start])
    edit(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(LENGTH_BYTES, "little") + text + content[data_start:])
