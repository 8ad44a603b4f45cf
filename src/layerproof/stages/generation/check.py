"""The generation stage, as the worker runs it: streamed within the cap, then loaded whole if that fits anywhere."""

import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.selection import has_tokenizer
from layerproof.core.errors import CannotRunError
from layerproof.core.findings import Finding, NotChecked, Rule
from layerproof.core.units import GB
from layerproof.report.details import GeneratedText
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages.generation import GenerationMetrics, comparison
from layerproof.stages.generation.keys import reads_shards_twice
from layerproof.stages.generation.loading import check_tensors, checked_plan, encode_prompts
from layerproof.streaming.greedy import Generation, generate
from layerproof.streaming.memory import CappedRun, run_within_cap, unless_out_of_memory
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import LoadPlan, make_plan
from layerproof.streaming.reference import Placement, bytes_needed, load_reference, placements
from layerproof.streaming.stock import stock_model
from layerproof.streaming.tokens import Tokens


@dataclass(frozen=True)
class Streamed:
    generation: Generation
    gb_per_second: float | None = None  # of weights moved, which AirLLM as shipped does not count
    not_run: tuple[str, ...] = ()  # the weights that these prompts never called for
    grouped: bool = False  # whether its experts ran as a grouped product, as the full load's then must


def evaluate_generation(
    device: torch.device, checkpoint: Checkpoint, shards: Checkpoint, settings: Settings
) -> Outcome:
    plan, options = checked_plan(checkpoint, settings), settings.generation
    outcome = check_tensors(plan)
    lost = comparison.lost_in_sharding(checkpoint, shards)
    if plan.faults or lost:
        outcome.findings += lost
        outcome.unfinished = "the model cannot be put together from these tensors, so it was not run"
        return outcome

    tokens = Tokens(checkpoint, plan.vocabulary, settings.trust_remote_code)
    prompts = encode_prompts(plan, tokens, options)
    for grouped in (True, False):  # torch does not promise that a grouped product rounds a batch as it does the stack
        run, over_the_cap = _stream_within_cap(device, shards, prompts, settings, grouped)
        placement, full = _run_reference(device, plan, prompts, options.max_new_tokens, run.result.grouped)
        if not (run.result.grouped and full and comparison.logit_differences(run.result.generation, full).any()):
            break
    streamed, speed = run.result.generation, run.result.gb_per_second
    outcome.findings += over_the_cap
    outcome.not_checked += _not_checked(device, run.result, checkpoint, shards, settings)

    kl = None
    if full is None:
        why = f"a full load needs {bytes_needed(plan) / GB:,.1f} GB of GPU or host memory, more than is free here"
        outcome.not_checked.append(NotChecked(what="streamed generation against a full load", why=why))
    elif options.compression is None:
        outcome.findings += comparison.mismatch(streamed, full, plan, shards, tokens)
    else:
        kl = comparison.comparable_kl(streamed, full)
        outcome.findings += comparison.compression_loss(kl, options)
    outcome.findings += comparison.non_finite(full or streamed, plan)
    outcome.texts = [
        GeneratedText(
            prompt=prompt,
            streamed=tokens.decode(streamed.tokens[row].tolist()),
            reference=tokens.decode(full.tokens[row].tolist()) if full else None,
        )
        for row, prompt in enumerate(options.prompts)
    ]
    outcome.metrics = GenerationMetrics(
        engine="AirLLM as shipped" if options.uses_stock_airllm else "layerproof",
        dtype=str(plan.model.config.dtype).removeprefix("torch."),
        streamed_seconds=round(streamed.seconds, 3),
        weights_gb_per_second=speed,
        prefetch=None if options.uses_stock_airllm else run.prefetched,
        peak_vram_gb=round(run.peak_bytes / GB, 4) if device.type == "cuda" else None,
        reference=str(placement) if placement else None,
        reference_seconds=round(full.seconds, 3) if full else None,
        max_logit_difference=float(comparison.logit_differences(streamed, full).max()) if full else None,
        tokens_equal=torch.equal(streamed.tokens, full.tokens) if full else None,
        compression_kl=kl,
    )
    return outcome


VRAM_CAP_EXCEEDED = Rule(
    "vram-cap-exceeded",
    blame="streaming",
    summary="The streamed model does not run within --max-vram-gb.",
    why="Even one weight at a time, the largest weight, the activations and the KV cache must fit together.",
    hint="Raise --max-vram-gb to the figure given, or use fewer or shorter prompts.",
)


def _stream_within_cap(
    device: torch.device, shards: Checkpoint, prompts: list[list[int]], settings: Settings, grouped: bool
) -> tuple[CappedRun[Streamed], list[Finding]]:
    """If the model does not fit under the cap, it is streamed once more without it, to learn what cap would do."""
    stream, cap = partial(_stream, device, shards, prompts, settings, grouped), settings.max_vram_gb
    if run := run_within_cap(device, cap, stream, prefetch=not settings.generation.uses_stock_airllm):
        return run, []
    if cap is not None and (run := run_within_cap(device, None, stream, prefetch=False)):
        needs = math.ceil(100 * max(run.reserved_bytes, run.peak_bytes) / GB) / 100
        message = f"Streaming ran out of memory under the cap of {cap:g} GB. It fits with --max-vram-gb {needs:g}."
        return run, [VRAM_CAP_EXCEEDED.at(message, measured=needs, limit=cap)]
    raise CannotRunError(f"{device} has too little free memory to stream this model, even one weight at a time")


def _stream(
    device: torch.device,
    shards: Checkpoint,
    prompts: list[list[int]],
    settings: Settings,
    grouped: bool,
    read_ahead: int,
) -> Streamed:
    plan, options = make_plan(shards, settings.trust_remote_code), settings.generation
    inputs = device, prompts, options.max_new_tokens, plan.traced_modules
    if options.uses_stock_airllm:
        dtype = plan.model.config.dtype
        with stock_model(shards, device, dtype, options.compression, settings.trust_remote_code) as stock:
            return Streamed(generate(stock.model, *inputs, "AirLLM as shipped"))
    budget = int(options.host_memory_gb * GB)
    with StreamedModel(plan, device, read_ahead=read_ahead, pinned_budget=budget, grouped=grouped) as streamed:
        generation = generate(streamed.model, *inputs, "streamed generation")
    speed = round(streamed.loader.bytes_moved / GB / generation.seconds, 3)
    return Streamed(generation, speed, streamed.weights_not_run(), streamed.ran_grouped)


def _run_reference(
    device: torch.device, plan: LoadPlan, prompts: list[list[int]], steps: int, grouped: bool
) -> tuple[Placement, Generation] | tuple[None, None]:
    def run(placement: Placement) -> Generation:
        model = load_reference(plan, device, placement, grouped=grouped)
        return generate(model, device, prompts, steps, plan.traced_modules, str(placement))

    for placement in placements(plan, device):
        if generation := unless_out_of_memory(device, partial(run, placement)):
            if placement is Placement.OFFLOADED:
                gc.collect()  # accelerate leaves the whole model in a cycle, in the host's memory
            return placement, generation
    return None, None


def _not_checked(
    device: torch.device, streamed: Streamed, checkpoint: Checkpoint, shards: Checkpoint, settings: Settings
) -> Iterator[NotChecked]:
    if device.type != "cuda" and settings.max_vram_gb is not None:
        yield NotChecked(what="--max-vram-gb", why="the model was streamed on a CPU")
    if streamed.not_run:
        what = f"generation with {len(streamed.not_run):,} weights, such as {streamed.not_run[0]}"
        yield NotChecked(what=what, why="these prompts never called for them (more prompts reach more experts)")
    if not has_tokenizer(checkpoint):
        yield NotChecked(what="the generated text", why="there is no tokenizer, so bytes were used as token ids")
    if reads_shards_twice(checkpoint, shards):
        why = "the originals were deleted, so the full load read the shards too"
        yield NotChecked(what="generation against the original files", why=why)
