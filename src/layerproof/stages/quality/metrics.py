"""What the quality stage measured. Without a source, whatever compares with one is left out."""

from layerproof.core.records import FiniteOrNull, Metrics, Record


class WorstScale(Record):
    name: str
    clipped: FiniteOrNull
    flushed: FiniteOrNull
    overshoot: FiniteOrNull


class SpanMetrics(Record):
    """The tokens that were predicted from more than `start` tokens of context, and at most `stop`."""

    start: int
    stop: int
    perplexity: FiniteOrNull
    mean_kl: FiniteOrNull | None = None
    mean_kl_se: FiniteOrNull | None = None


class WayMetrics(Record):
    """One way of serving."""

    name: str  # "weights only", "NVFP4 activations, an FP8 KV cache"
    targets: list[str]  # those that serve it so
    judged: bool  # whether the limits bind it: it is a target's, or there is no target
    perplexity: FiniteOrNull
    perplexity_se: FiniteOrNull
    mean_kl: FiniteOrNull | None = None
    mean_kl_se: FiniteOrNull | None = None
    p99_kl: FiniteOrNull | None = None
    p99_kl_se: FiniteOrNull | None = None
    top1_agreement: FiniteOrNull | None = None
    top1_agreement_se: FiniteOrNull | None = None
    by_position: list[SpanMetrics]
    # The mean of each run of about 32 tokens. Two reports with one `tokens_digest` can be compared run by run.
    run_kl: list[FiniteOrNull] | None = None
    run_top1: list[FiniteOrNull] | None = None


class QualityMetrics(Metrics, frozen=True):
    """`*_se` is a standard error. Figures with no prefix are of the weights alone, and `w4a4_*` of Blackwell's way."""

    tokens: int
    context: int
    tokens_digest: str
    ways: list[WayMetrics]
    reused: bool = False  # the whole result, from an earlier run on the same bytes
    source_reused: bool | None = None
    worst_layers: list[str] | None = None
    mean_kl: FiniteOrNull | None = None
    mean_kl_se: FiniteOrNull | None = None
    p99_kl: FiniteOrNull | None = None
    p99_kl_se: FiniteOrNull | None = None
    top1_agreement: FiniteOrNull | None = None
    top1_agreement_se: FiniteOrNull | None = None
    perplexity: FiniteOrNull
    perplexity_se: FiniteOrNull
    source_perplexity: FiniteOrNull | None = None
    source_perplexity_se: FiniteOrNull | None = None
    baseline_perplexity: FiniteOrNull | None = None  # of guessing from how often each token occurs; without a source
    noise_floor_kl: FiniteOrNull | None = None  # the source against itself in another precision
    noise_floor_kl_se: FiniteOrNull | None = None
    w4a4_mean_kl: FiniteOrNull | None = None
    w4a4_mean_kl_se: FiniteOrNull | None = None
    w4a4_p99_kl: FiniteOrNull | None = None
    w4a4_p99_kl_se: FiniteOrNull | None = None
    w4a4_top1_agreement: FiniteOrNull | None = None
    w4a4_top1_agreement_se: FiniteOrNull | None = None
    w4a4_perplexity: FiniteOrNull | None = None
    w4a4_perplexity_se: FiniteOrNull | None = None
    input_scales_measured: int | None = None
    inputs_clipped: float | None = None  # shares of all inputs
    inputs_flushed: float | None = None
    worst_input_scales: list[WorstScale] | None = None
    kv_scales_measured: int | None = None
    worst_kv_scales: list[WorstScale] | None = None
    experts_unreached: int | None = None
    first_experts_unreached: list[str] | None = None
    peak_vram_gb: float | None = None
