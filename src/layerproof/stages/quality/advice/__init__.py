"""What to keep in BF16: ranks the groups of projections, and measures the best few restored from the source."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from layerproof.core.errors import reason_for
from layerproof.formats.weight import Format
from layerproof.report.details import Advice, RankedGroup, RestoredQuality
from layerproof.report.wording import counted, with_error
from layerproof.settings.sections import QualitySettings
from layerproof.stages.quality.advice.basis import changed_basis
from layerproof.stages.quality.advice.groups import ProjectionGroup, for_llmcompressor, for_modelopt, projection_groups
from layerproof.stages.quality.advice.restoring import restored_scores
from layerproof.stages.quality.advice.sensitivity import kl_shares
from layerproof.stages.quality.passes import Models, NoRoomError
from layerproof.stages.quality.ways import Way
from layerproof.streaming.divergence import Scores, mean_of
from layerproof.streaming.emulation import Emulation, Emulator
from layerproof.streaming.model import StreamedModel

NOT_ASKED = "not asked for; `--set quality.advice=true` finds it in five more passes"
NO_ROOM = "there is too little GPU memory for a backward pass (see --max-vram-gb)"
RANKING_TOKENS = (1024, 256)  # the second if there is no room for the first
RANKING_KEPT = 100


def advise(models: Models, windows: torch.Tensor, scores: Mapping[Way, Scores]) -> Advice | None:
    """For the worst of the ways that are judged. None if there is no source, or nothing is quantised."""
    if models.source is None or all(weight.format is Format.PLAIN for weight in models.shards.weights.values()):
        return None
    if not models.settings.quality.advice:
        return Advice(reason=NOT_ASKED)
    way = max((way for way in scores if way.judged), key=lambda way: float(scores[way].kl.mean()))
    try:
        return _advise(models, windows, way.emulation, scores[way])
    except NoRoomError:
        return Advice(reason=NO_ROOM)
    except Exception as error:  # not every family's code has a backward pass, and the verdict does not rest on this
        return Advice(reason=f"the groups could not be ranked and restored ({reason_for(error)})")


def _advise(models: Models, windows: torch.Tensor, way: Emulation, before: Scores) -> Advice:
    assert models.source_plan is not None
    if sign := changed_basis(models.shards, models.plan, models.source_plan, models.device):
        return Advice(reason=f"the source's weights cannot be put back one group at a time, since {sign}")
    if not math.isfinite(before.kl.mean()):
        return Advice(reason="the checkpoint's predictions are not finite")
    shares = estimate_shares(models, windows, way)
    ranked = sorted(
        (group for group in shares if shares[group] > 0), key=lambda group: group.added_bytes / shares[group]
    )
    if not ranked:
        return Advice(reason="no quantised projection that the text reached differs from the source's")
    size = sum(tensor.length for tensor in models.shards.tensors.values())
    best = _best_few(ranked, size, models.settings.quality)
    after = restored_scores(models, windows, way, best)
    kl, won_back = mean_of(after.kl), mean_of(before.kl - after.kl)
    ranking = [
        RankedGroup(modules=group.modules, added_bytes=group.added_bytes, estimated_kl=shares[group])
        for group in ranked[:RANKING_KEPT]
    ]
    if not won_back.value > 0:
        change = with_error(-won_back.value, won_back.error, "+.3g")
        tried = f"with the best {counted(len(best), 'group')} restored from the source"
        return Advice(reason=f"{tried}, the mean KL divergence did not fall ({change})", ranking=ranking)
    in_source = [module for group in best for module in group.source_modules]
    return Advice(
        modules=[module for group in best for module in group.modules],
        measured=RestoredQuality(
            served=str(way),
            added_bytes=sum(group.added_bytes for group in best),
            mean_kl=kl.value,
            mean_kl_se=kl.error,
            won_back=won_back.value,
            won_back_se=won_back.error,
            top1_agreement=float(after.agrees.mean()),
        ),
        modelopt=list(map(for_modelopt, in_source)),
        llmcompressor=list(map(for_llmcompressor, in_source)),
        ranking=ranking,
    )


def estimate_shares(models: Models, windows: torch.Tensor, way: Emulation) -> dict[ProjectionGroup, float]:
    """Each group's share of the mean KL divergence. The KV cache is not rounded, which would stop the gradients."""

    def run(tokens: int, read_ahead: int) -> dict[ProjectionGroup, float]:
        assert models.source is not None
        sample = windows[:: math.ceil(windows[:, 1:].numel() / tokens), : tokens + 1]
        plan = models.new_plan(models.source)
        groups = projection_groups(models.plan, plan)
        originals = {binding: original for group in groups for binding, original in group.originals.items()}
        streamed = StreamedModel(plan, models.device, read_ahead=read_ahead)
        with streamed, Emulator(streamed, models.quantisation).applying(replace(way, kv_cache=None)):
            shares = kl_shares(streamed, sample, originals)
        return {group: sum(shares[binding] for binding in group.originals) for group in groups}

    most, fewest = RANKING_TOKENS
    try:
        return models.within_cap("ranking", partial(run, most))
    except NoRoomError:
        return models.within_cap("ranking", partial(run, fewest))


def _best_few(ranked: Sequence[ProjectionGroup], size: int, settings: QualitySettings) -> list[ProjectionGroup]:
    """The first whatever it adds, and then in rank order each that still fits."""
    best, room = [ranked[0]], size * settings.advice_growth - ranked[0].added_bytes
    for group in ranked[1:]:
        if group.added_bytes <= room and len(best) < settings.advice_groups:
            best.append(group)
            room -= group.added_bytes
    return best
