import numpy as np
import pytest
import torch

from layerproof.streaming.divergence import Scores, mean_of, measure_divergence, score_logits


def divergence(source, logits, truth):
    return measure_divergence(Scores(*score_logits(source, logits, truth).double().numpy()))


def test_the_figures_are_torchs_own():
    torch.manual_seed(0)
    source, truth = torch.randn(300, 50), torch.randint(50, (300,))
    logits = source + torch.randn(300, 50)
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (source, logits)))
    found = divergence(source, logits, truth)
    assert found.mean_kl.value == pytest.approx(kl.mean().item(), rel=1e-4)
    assert found.p99_kl.value == pytest.approx(kl.quantile(0.99).item(), rel=1e-4)
    assert found.top1_agreement.value == pytest.approx((source.argmax(1) == logits.argmax(1)).float().mean().item())
    assert found.perplexity.value == pytest.approx(torch.nn.functional.cross_entropy(logits, truth).exp().item())
    assert found.mean_kl.error == pytest.approx(kl.std().item() / 300**0.5, rel=0.5)


def test_tokens_that_repeat_their_neighbours_do_not_shrink_the_error():
    torch.manual_seed(0)
    source, logits, truth = torch.randn(32, 50), torch.randn(32, 50), torch.randint(50, (32,))
    alike = divergence(*(rows.repeat_interleave(32, 0) for rows in (source, logits, truth)))
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (source, logits)))
    assert alike.mean_kl.error == pytest.approx(kl.std().item() / 32**0.5, rel=0.25)


@pytest.mark.parametrize(("true_mean", "least", "most"), [(0, 0, 5), (1, 900, 1000)])
def test_two_runs_that_agree_by_chance_do_not_make_a_mean_clear(true_mean, least, most):
    texts = np.random.default_rng(0).normal(true_mean, size=(1000, 64))
    assert least <= sum(each.value > 3 * each.error for each in map(mean_of, texts)) <= most


def test_a_mean_of_tokens_that_repeat_their_neighbours_has_the_error_of_its_runs():
    runs = np.random.default_rng(0).normal(size=32)
    assert mean_of(runs.repeat(32)).error == pytest.approx(runs.std(ddof=1) / 32**0.5)


@pytest.mark.parametrize(("logit", "agreement", "least_kl", "most_kl"), [(-30.0, 1, 0, 1e-4), (30.0, 0, 20, 40)])
def test_the_rows_that_pad_a_head_count_where_they_would_be_sampled(logit, agreement, least_kl, most_kl):
    torch.manual_seed(0)
    source, truth = torch.randn(64, 50), torch.randint(50, (64,))
    found = divergence(source, torch.nn.functional.pad(source, (0, 14), value=logit), truth)
    assert found.top1_agreement.value == agreement
    assert least_kl <= found.mean_kl.value < most_kl


def test_a_trimmed_vocabulary_is_held_against_the_same_rows_of_the_source():
    torch.manual_seed(0)
    source, truth = torch.randn(64, 50), torch.randint(40, (64,))
    assert divergence(source, source[:, :40], truth).mean_kl.value == 0
