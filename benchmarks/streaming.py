"""layerproof's streaming against AirLLM and accelerate: an 8-layer Llama of 4096 x 14336, 12 tokens, warm page cache.

python -m benchmarks.streaming FOLDER [--device cuda:0] [--shrink N]

FOLDER gets 5.5 GB of checkpoints, and LAYERPROOF_HOME as much in shards.
"""

import contextlib
import gc
import io
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.streaming_models import PROMPTS, arguments, llama, random_checkpoint
from layerproof.checkpoint.description import Checkpoint
from layerproof.core.units import GB
from layerproof.device.memory import free_cached_memory, peak_memory
from layerproof.streaming.greedy import Generation, generate
from layerproof.streaming.model import READ_AHEAD_BYTES, StreamedModel
from layerproof.streaming.plan import make_plan
from layerproof.streaming.reference import Placement, load_reference
from layerproof.streaming.skeleton import HFModel
from layerproof.streaming.stock import stock_model

TOKENS = 12
REPEATS = 3  # of our own runs, which are short enough for noise to matter; the median is shown
PINNED_BUDGET = 8 * GB


@dataclass(frozen=True)
class Timing:
    generation: Generation
    seconds: float
    bytes_moved: int


class Bench:
    def __init__(self, device: torch.device, checkpoint: Checkpoint, shards: Checkpoint) -> None:
        self.device, self.shards = device, shards
        self._plan = make_plan(checkpoint, False)
        self._all_bytes = TOKENS * sum(tensor.length for tensor in shards.tensors.values())
        self.logits = self._generate(load_reference(self._plan, device, Placement.FULL)).logits

    def ours(
        self, pinned_budget: int = 0, *, read_ahead: int = READ_AHEAD_BYTES, count_pinning: bool = False
    ) -> Timing:
        plan = make_plan(self.shards, False)
        with StreamedModel(plan, self.device, read_ahead=read_ahead, pinned_budget=pinned_budget) as streamed:
            if not count_pinning:
                self._generate(streamed.model, 1)
            before = streamed.loader.bytes_moved
            runs = [self._generate(streamed.model) for _ in range(1 if count_pinning else REPEATS)]
            moved = (streamed.loader.bytes_moved - before) // len(runs)
        return Timing(runs[-1], statistics.median(run.seconds for run in runs), moved)

    def airllm(self, *, freeze: bool) -> Timing:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as stack:
            stock = stack.enter_context(stock_model(self.shards, self.device, torch.bfloat16, None, False))
            if freeze:
                gc.freeze()
                stack.callback(gc.unfreeze)
            return self._once(stock.model)

    def offload(self) -> Timing:
        return self._once(load_reference(self._plan, self.device, Placement.OFFLOADED))

    def _once(self, model: HFModel) -> Timing:
        generation = self._generate(model)
        return Timing(generation, generation.seconds, self._all_bytes)

    def _generate(self, model: HFModel, tokens: int = TOKENS) -> Generation:
        return generate(model, self.device, PROMPTS, tokens, self._plan.traced_modules, "benchmark")


def main() -> None:
    args = arguments(__doc__)
    device = args.device
    bf16, nvfp4 = (
        Bench(device, *random_checkpoint(args.folder / name, llama(args.shrink), device, nvfp4=name == "nvfp4"))
        for name in ("bf16", "nvfp4")
    )
    contenders: list[tuple[str, Bench, Callable[[], Timing]]] = [
        ("AirLLM as shipped", bf16, partial(bf16.airllm, freeze=False)),
        ("AirLLM after gc.freeze()", bf16, partial(bf16.airllm, freeze=True)),
        ("accelerate cpu_offload", bf16, bf16.offload),
        ("layerproof, page cache", bf16, bf16.ours),
        ("layerproof, one weight at a time", bf16, partial(bf16.ours, read_ahead=0)),
        ("layerproof, pinned, with the time to pin", bf16, partial(bf16.ours, PINNED_BUDGET, count_pinning=True)),
        ("layerproof, once pinned", bf16, partial(bf16.ours, PINNED_BUDGET)),
        ("layerproof, NVFP4, page cache", nvfp4, nvfp4.ours),
        ("layerproof, NVFP4, once pinned", nvfp4, partial(nvfp4.ours, PINNED_BUDGET)),
    ]
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu")
    print("| how | seconds | against AirLLM | weights moved | peak VRAM | logit difference |\n" + "|---" * 6 + "|")
    baseline = None
    for name, bench, run in contenders:
        free_cached_memory(device)
        with peak_memory(device) as peak:
            timing = run()
        baseline = baseline or timing.seconds
        difference = (timing.generation.logits - bench.logits).abs().max()
        speed = f"{baseline / timing.seconds:.1f}x | {timing.bytes_moved / GB / timing.seconds:.1f} GB/s"
        print(f"| {name} | {timing.seconds:.2f} | {speed} | {(peak.bytes or 0) / 1e6:.0f} MB | {difference:g} |")


if __name__ == "__main__":
    main()
