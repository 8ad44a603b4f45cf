"""Make a ModelOpt NVFP4 checkpoint with nvidia-modelopt. AWQ, MSE and 4-over-6 need a GPU.

usage: make_modelopt.py SOURCE_DIR OUTPUT_DIR NVFP4 [--keep PATTERN ...]
The scheme is NVFP4 (= NVFP4_DEFAULT_CFG) or the name of any mtq.*_CFG.
"""

import argparse
import os
import time

os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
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
    p.add_argument("scheme")
    p.add_argument("--keep", nargs="*", default=[], help="quantizers to disable")
    a = p.parse_args()
    start = time.time()
    tok = AutoTokenizer.from_pretrained(a.source)
    model = (
        AutoModelForCausalLM.from_pretrained(a.source, dtype=torch.bfloat16)
        .eval()
        .to("cuda" if torch.cuda.is_available() else "cpu")
    )

    def calibrate(m):
        for text in CALIBRATION:
            m(tok(text, return_tensors="pt").input_ids.to(m.device))

    config = getattr(mtq, "NVFP4_DEFAULT_CFG" if a.scheme == "NVFP4" else a.scheme)
    disabled = [{"quantizer_name": pattern, "enable": False} for pattern in a.keep]
    config = config | {"quant_cfg": [*config["quant_cfg"], *disabled]}
    with torch.no_grad():
        mtq.quantize(model, config, calibrate)
        export_hf_checkpoint(model, export_dir=a.output)
    tok.save_pretrained(a.output)
    print(f"wrote {a.output} in {time.time() - start:.1f}s")


if __name__ == "__main__":
    main()
