"""`layerproof inspect` on sparse NVFP4 checkpoints with Kimi-K3's count of experts, up to a million tensors.

python -m benchmarks.inspection [--against CLONE]
"""

import argparse
import json
import math
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.clones import clone
from layerproof.checkpoint.description import CONFIG, INDEX
from layerproof.io.tensors import DTYPES

HIDDEN, WIDTH, EXPERTS, VOCABULARY = 3584, 3072, 896, 163840
FEW_LAYERS, MANY_LAYERS = 24, 96
SCALE = struct.pack("<f", 2.5e-4)

Entry = tuple[str, str, list[int]]


class Cost(NamedTuple):
    seconds: float  # of CPU time, which other work on the machine changes least
    gigabytes: float


def layer(name: str) -> Iterator[Entry]:
    for norm in ("input_layernorm", "post_attention_layernorm"):
        yield f"{name}.{norm}.weight", "BF16", [HIDDEN]
    for leaf in "qkvo":
        yield f"{name}.self_attn.{leaf}_proj.weight", "BF16", [HIDDEN, HIDDEN]
    yield f"{name}.mlp.gate.weight", "BF16", [EXPERTS, HIDDEN]
    for expert in range(EXPERTS):
        for leaf, rows, columns in (("gate", WIDTH, HIDDEN), ("up", WIDTH, HIDDEN), ("down", HIDDEN, WIDTH)):
            weight = f"{name}.mlp.experts.{expert}.{leaf}_proj"
            yield f"{weight}.weight", "U8", [rows, columns // 2]
            yield f"{weight}.weight_scale", "F8_E4M3", [rows, columns // 16]
            yield from ((f"{weight}.{scale}", "F32", []) for scale in ("weight_scale_2", "input_scale"))


def write_shard(path: Path, entries: list[Entry]) -> None:
    """The header and the scalar scales, which come first. The rest of the file is a hole."""
    header, end = {}, 0
    for name, dtype, shape in sorted(entries, key=lambda entry: -DTYPES[entry[1]].bits):
        start, end = end, end + math.prod(shape) * DTYPES[dtype].bits // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + SCALE * sum(dtype == "F32" for _, dtype, _ in entries))
        file.truncate(8 + len(text) + end)


def write_model(folder: Path, layers: int) -> int:
    """Returns the number of tensors."""
    folder.mkdir()
    shapes = {"model.embed_tokens": [VOCABULARY, HIDDEN], "lm_head": [VOCABULARY, HIDDEN], "model.norm": [HIDDEN]}
    outer = [(f"{name}.weight", "BF16", shape) for name, shape in shapes.items()]
    index = {}
    for number in range(layers):
        file, entries = f"model-{number:05}.safetensors", [*layer(f"model.layers.{number}"), *outer * (number == 0)]
        write_shard(folder / file, entries)
        index |= {name: file for name, _, _ in entries}
    (folder / INDEX).write_text(json.dumps({"weight_map": index}))
    config = {"num_hidden_layers": layers, "num_experts": EXPERTS, "hidden_size": HIDDEN, "vocab_size": VOCABULARY}
    config |= {"model_type": "wide_moe", "architectures": ["WideMoeForCausalLM"]}  # a family that has no row
    table = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*self_attn*", "*.mlp.gate"]}
    (folder / CONFIG).write_text(json.dumps(config | {"quantization_config": table}))
    return len(index)


def inspected(model: Path, source: Path | None = None) -> Cost:
    """The whole command, which must pass."""
    environment = os.environ | {"LAYERPROOF_HOME": f"{model}-home"} | ({"PYTHONPATH": str(source)} if source else {})
    command = [sys.executable, "-m", "layerproof", "inspect", str(model), "--target", "vllm:b200:tp8"]
    process = subprocess.Popen([*command, "--out", f"{model}-out"], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"inspect did not pass {model}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)


def parsed(model: Path) -> float:
    """The CPU time of `json.loads` on the index and the headers, with nothing checked or kept."""
    started = time.process_time()
    json.loads((model / INDEX).read_bytes())
    for path in model.glob("*.safetensors"):
        with path.open("rb") as file:
            json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=clone, help="a clone of another release, run on the smaller checkpoint")
    against, costs = parser.parse_args().against, []
    with tempfile.TemporaryDirectory() as scratch:
        for layers in (FEW_LAYERS, MANY_LAYERS):
            model = Path(scratch) / f"model-{layers}"
            tensors = write_model(model, layers)
            costs.append(cost := inspected(model))
            print(
                f"{tensors:>9,} tensors: {cost.seconds:.1f} s, {cost.seconds / parsed(model):.1f}x parsing their JSON; "
                f"{cost.gigabytes:.2f} GiB"
            )
            if against and layers == FEW_LAYERS:
                other = inspected(model, against / "src")
                ratio = other.seconds / cost.seconds
                print(f"  the other: {other.seconds:.1f} s, {ratio:.1f}x as long; {other.gigabytes:.2f} GiB")
    print(f"{MANY_LAYERS // FEW_LAYERS} times the layers take {costs[1].seconds / costs[0].seconds:.1f} times as long")


if __name__ == "__main__":
    main()
