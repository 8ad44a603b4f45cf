"""Make a compressed-tensors NVFP4 checkpoint on a CPU with llmcompressor.

usage: make_llmcompressor.py SOURCE_DIR OUTPUT_DIR {NVFP4,NVFP4A16} [--keep ENTRY ...]
"""

import argparse
import os
import time

os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

CALIBRATION = [
    "The harbour froze early that winter, so the ferry crews repaired nets and painted the hulls until March.",
    'def mean(xs):\n    if not xs:\n        raise ValueError("empty list")\n    return sum(xs) / len(xs)\n',
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n"
    "<|im_start|>assistant\nAir scatters short wavelengths more than long ones.<|im_end|>\n",
    "A train leaves at 09:15 and covers 240 km at 80 km/h. It arrives three hours later, at 12:15.",
    "Whisk two eggs with a cup of milk, fold in the flour, and let the batter rest for twenty minutes.",
    "The committee rejected the budget, arguing that the forecast ignored interest rates and the cost of repairs.",
    "Cells copy their DNA before they divide, and enzymes correct most of the mistakes made along the way.",
    '"Where did you leave the key?" she asked. He pointed at the drawer, but it was already open and empty.',
]


def main():
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("source")
    p.add_argument("output")
    p.add_argument("scheme", choices=["NVFP4", "NVFP4A16"])
    p.add_argument("--keep", nargs="*", default=[], help="more entries for `ignore`")
    a = p.parse_args()
    start = time.time()
    tok = AutoTokenizer.from_pretrained(a.source)
    model = AutoModelForCausalLM.from_pretrained(a.source, dtype=torch.bfloat16)
    recipe = QuantizationModifier(targets="Linear", scheme=a.scheme, ignore=["lm_head", r"re:.*mlp\.gate$", *a.keep])
    data = {}
    if a.scheme == "NVFP4":  # the activations' global scale needs calibration
        rows = [dict(tok(t)) for t in CALIBRATION]
        # llmcompressor 0.15's activation observer fails on DeepSeek models when sample lengths differ.
        n = min(len(r["input_ids"]) for r in rows)
        rows = [{k: v[:n] for k, v in r.items()} for r in rows]
        data = {
            "dataset": Dataset.from_list(rows),
            "num_calibration_samples": len(CALIBRATION),
            "max_seq_length": 64,
            "shuffle_calibration_samples": False,
        }
    oneshot(model=model, processor=tok, recipe=recipe, **data)
    model.save_pretrained(a.output, save_compressed=True)
    tok.save_pretrained(a.output)
    print(f"wrote {a.output} in {time.time() - start:.1f}s")


if __name__ == "__main__":
    main()
