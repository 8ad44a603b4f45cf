"""Can the model be loaded: does the checkpoint hold each tensor that it needs, and no other?"""

import re

from layerproof.checkpoint.description import Checkpoint
from layerproof.core.findings import NotChecked, Rule, Violation
from layerproof.core.stages import Stage
from layerproof.models.names import role_of
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.settings.sections import GenerationSettings
from layerproof.streaming.plan import MISSING, LoadPlan, make_plan
from layerproof.streaming.skeleton import CannotStreamError
from layerproof.streaming.stock import stock_refusal
from layerproof.streaming.tokens import Tokens

_KV_CACHE = re.compile(r"\.((k|v|q|kv|prob|output)_scale|qscale_act|[kv]_proj\.[kv]_bias|[kv]_zero_point)$")
_COMPUTED = re.compile(r"\.(inv_freq|position_ids|masked_bias)$")  # older writers stored these
_TOWER = ("vision_tower", "multi_modal_projector")  # of a model in Mistral's layout, only the language model is built


def reason_to_refuse(checkpoint: Checkpoint, settings: Settings) -> str | None:
    try:
        plan = checked_plan(checkpoint, settings)
        tokens = Tokens(checkpoint, plan.vocabulary, settings.trust_remote_code)
        if Stage.GENERATION in settings.stages:
            encode_prompts(plan, tokens, settings.generation)
    except CannotStreamError as error:
        return str(error)
    return None


def checked_plan(checkpoint: Checkpoint, settings: Settings) -> LoadPlan:
    """Raises CannotStreamError if layerproof cannot run the model. The checkpoint's own faults are in `plan.faults`."""
    plan = make_plan(checkpoint, settings.trust_remote_code)
    absent = [name for name, fault in plan.faults.items() if fault == MISSING]
    if absent and (unexpected := _unexpected(plan)):
        raise CannotStreamError(
            f"its names are not those that transformers knows: {type(plan.model).__name__} needs {absent[0]} "
            f"and has no place for {unexpected[0]}"
        )
    uses_stock = Stage.GENERATION in settings.stages and settings.generation.uses_stock_airllm
    if uses_stock and (reason := stock_refusal(plan, settings.generation.compression)):
        raise CannotStreamError(reason)
    return plan


def encode_prompts(plan: LoadPlan, tokens: Tokens, settings: GenerationSettings) -> list[list[int]]:
    """Rotary positions go on for ever. A table of learned ones ends, and on a GPU reading past it ends the context."""
    prompts = [tokens.start() + tokens.encode(prompt) or [0] for prompt in settings.prompts]
    length = max(map(len, prompts)) + settings.max_new_tokens
    longest = None if getattr(plan.text_config, "rope_parameters", None) else plan.positions
    if longest and longest < length:
        raise CannotStreamError(
            f"a prompt and --max-new-tokens come to {length:,} tokens, and the model has {longest:,} positions"
        )
    return prompts


MODEL_CANNOT_LOAD = Rule(
    "model-cannot-load",
    summary="A tensor that the model needs is absent, or does not have the shape that config.json calls for.",
    why="An engine either refuses the checkpoint or fills the gap with random numbers.",
    hint="Export again, or restore the config.json that belongs to these weights.",
)
WEIGHT_NEVER_LOADED = Rule(
    "weight-never-loaded",
    severity="warning",
    summary="The checkpoint holds a tensor for which the model has no place.",
    why="If the model was trained with it, it is being served without a part of itself.",
    hint="Check config.json against the source's: a bias, a norm or a layer may have been switched off.",
)


def check_tensors(plan: LoadPlan) -> Outcome:
    """Reports missing and unexpected keys."""
    findings = MODEL_CANNOT_LOAD.over(Violation(name, fault) for name, fault in plan.faults.items())
    unexpected = _unexpected(plan)
    findings += WEIGHT_NEVER_LOADED.over(
        Violation(name, f"has no place in {type(plan.model).__name__}") for name in unexpected
    )
    names = [weight.name for weight in plan.unused if not _COMPUTED.search(weight.name)]
    not_checked = []
    if any(map(_KV_CACHE.search, names)):
        not_checked.append(NotChecked(what="generation with a quantised KV cache", why="the cache is kept unquantised"))
    if skipped := sorted({name for name in names if not _KV_CACHE.search(name)} - set(unexpected)):
        what = f"generation with {skipped[0]}" + (f" and {len(skipped) - 1:,} more tensors" if skipped[1:] else "")
        not_checked.append(NotChecked(what=what, why="transformers does not run them, as with multi-token prediction"))
    return Outcome(findings=findings, not_checked=not_checked)


def _unexpected(plan: LoadPlan) -> list[str]:
    """The unused weights that no known reason explains."""
    expected = [_KV_CACHE, _COMPUTED, *(plan.model._keys_to_ignore_on_load_unexpected or ())]
    config = plan.text_config
    drafts = range(len(plan.layers), len(plan.layers) + (getattr(config, "num_nextn_predict_layers", None) or 0))
    return [
        weight.name
        for weight in plan.unused
        if not any(re.search(pattern, weight.tensors[0].name) for pattern in expected)
        and (role := role_of(weight.name)).layer not in drafts
        and not (role.stack or role.part).startswith(("mtp", *(_TOWER if plan.is_text_only else ())))
    ]
