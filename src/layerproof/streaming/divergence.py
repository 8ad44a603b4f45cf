"""KL divergence, top-1 agreement and perplexity of one model against another, with standard errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F

from layerproof.core.errors import CannotRunError

if TYPE_CHECKING:
    from layerproof.streaming.teacher_forcing import Predictions

# Neighbouring tokens are alike, so standard errors come from resampling runs of them, not single ones.
RUN_LENGTH = 32
RESAMPLES = 200


def kl_divergence(reference: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """KL(reference || other) in nats, for each row of two [tokens, vocabulary] logits."""
    p, q = reference.float().log_softmax(-1), other.float().log_softmax(-1)
    return (p.exp() * (p - q)).masked_fill(p == -torch.inf, 0).sum(-1).clamp(min=0)


@dataclass(frozen=True)
class Scores:
    """One pass against the source, token by token. Without a source, all but `loss` are NaN."""

    loss: np.ndarray  # of the token that really came next, in nats
    source_loss: np.ndarray
    kl: np.ndarray
    agrees: np.ndarray  # 1 where the first choices are the same


def score(source: "Predictions | None", passes: "Sequence[Predictions]", truth: torch.Tensor) -> list[Scores]:
    """`truth` is the [tokens] that really came next. The source may go on for longer than the passes."""
    chunks: list[list[torch.Tensor]] = [[] for _ in passes]
    for rows in passes[0].chunks():
        wanted = None if source is None else source.logits(rows)
        if wanted is not None and wanted.isnan().any():
            raise CannotRunError(
                "the source's own logits hold NaN, so nothing can be held against it; check it by itself"
            )
        for its_chunks, each in zip(chunks, passes, strict=True):
            its_chunks.append(score_logits(wanted, each.logits(rows), truth[rows]).cpu())
    return [Scores(*torch.cat(its_chunks, dim=1).double().numpy()) for its_chunks in chunks]


def score_logits(source: torch.Tensor | None, logits: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """The fields of `Scores` as [4, tokens], from [tokens, vocabulary] logits."""
    truth = truth.to(logits.device)
    if source is None:
        loss = F.cross_entropy(logits.float(), truth, reduction="none")
        return F.pad(loss[None], (0, 0, 0, 3), value=torch.nan)
    if padding := logits.shape[-1] - source.shape[-1]:  # a server samples from a padded head's rows too
        source = F.pad(source, (0, padding), value=-torch.inf)  # or cuts it, where ours was trimmed
    losses = [F.cross_entropy(rows.float(), truth, reduction="none") for rows in (logits, source)]
    return torch.stack([*losses, kl_divergence(source, logits), source.argmax(-1) == logits.argmax(-1)])


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # one standard error


@dataclass(frozen=True)
class Divergence:
    mean_kl: Estimate
    p99_kl: Estimate
    top1_agreement: Estimate
    perplexity: Estimate
    source_perplexity: Estimate


def runs_of(values: np.ndarray) -> list[np.ndarray]:
    """Of about RUN_LENGTH tokens each, and at least two."""
    return np.array_split(values, max(2, len(values) // RUN_LENGTH))


def mean_of(values: np.ndarray) -> Estimate:
    """Of a figure for each token. Given the differences between two passes, its error is the paired one.

    A few runs may agree by chance, so the error is no less than that of so many independent tokens.
    """
    with np.errstate(all="ignore"):
        means = np.array([run.mean() for run in runs_of(values)])
        error = max(each.std(ddof=1) / len(each) ** 0.5 for each in (means, values))
        return Estimate(float(values.mean()), float(error))


def measure_divergence(scores: Scores) -> Divergence:
    measured = np.stack([scores.kl, scores.agrees, scores.loss, scores.source_loss], axis=1)
    runs = runs_of(measured)
    draws = np.random.default_rng(0).integers(len(runs), size=(RESAMPLES, len(runs)))
    with np.errstate(all="ignore"):  # a ruined model's perplexity overflows
        errors = np.std([_statistics(np.concatenate([runs[run] for run in draw])) for draw in draws], axis=0, ddof=1)
        return Divergence(*map(Estimate, _statistics(measured), errors.tolist()))


def _statistics(measured: np.ndarray) -> list[float]:
    kl, agrees, loss, source_loss = measured.T
    figures = kl.mean(), np.quantile(kl, 0.99), agrees.mean(), np.exp(loss.mean()), np.exp(source_loss.mean())
    return [float(figure) for figure in figures]
