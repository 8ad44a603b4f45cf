"""The measurements behind the findings: what the tables, heat maps and charts are drawn from."""

from layerproof.core.records import Number, Record, Text, Tree
from layerproof.core.stages import Stage


class ProjectionRow(Record):
    """One weight matrix; a stack of experts gives a row for each. Null means that a figure was not measured."""

    name: Text
    layer: int | None
    """Null outside the decoder's layers."""
    projection: Text
    """The same in every layer and expert: `self_attn.q_proj`, `mlp.experts.up_proj`."""
    expert: int | None = None
    format: str
    rows: int
    columns: int
    global_scale: Number | None = None
    """As a multiplier, whatever the dialect."""
    input_scale: Number | None = None
    weight_amax: Number | None = None
    bad_values: int = 0
    """NaN or negative block scales, or non-finite elements."""
    zero_rows: int = 0
    # Against the source model.
    sqnr_db: Number | None = None
    gain: Number | None = None
    worst_row_db: Number | None = None
    # The kernel's output against the reference's.
    kernel_error: Number | None = None
    kernel_gain: Number | None = None
    kernel_worst_row: Number | None = None
    kernel_cosine: Number | None = None
    kernel_mse: Number | None = None
    kernel_amax: Number | None = None
    kernel_allowance_used: Number | None = None
    """Above 1 fails."""
    faults: list[str] = []
    """The rules that it breaks."""
    codes_proved: Number | None = None
    """The share that is the source's rounded to nearest. Null where a flipped bit would not show."""
    damaged_row: int | None = None
    """With `damaged_column`, the place of the first code or block scale that the proof found wrong."""
    damaged_column: int | None = None


class KernelCase(Record):
    stage: Stage
    kernel: Text
    case: Text
    passed: bool
    allowance_used: Number | None = None
    """Above 1 fails."""
    metrics: Tree = {}
    repeat: Text = ""
    """The command that runs this case alone."""


class GeneratedText(Record):
    prompt: Text
    streamed: Text
    reference: Text | None
    """Null when there was no full load."""


class LayerDrift(Record):
    """Relative L2 errors of a layer's output against the source model's."""

    layer: int
    own_error: Number
    """Given the source's input."""
    drift: Number
    """Given its own model's input, so with all earlier errors."""


class RankedGroup(Record):
    """Projections that an engine lets one leave unquantised only together."""

    modules: list[Text]
    """As the checkpoint names them. A layer's routed experts are one module: `model.layers.3.mlp.experts`."""
    added_bytes: int
    """If they were in BF16."""
    estimated_kl: Number
    """Their share of the mean KL divergence, in nats."""


class RestoredQuality(Record):
    """A pass over the same text with some modules restored from the source. `*_se` is a standard error."""

    served: str
    """The way of serving that was measured."""
    added_bytes: int
    mean_kl: Number
    mean_kl_se: Number
    won_back: Number
    """How much lower the mean KL divergence is than the checkpoint's own."""
    won_back_se: Number
    top1_agreement: Number


class Advice(Record):
    """What to keep in BF16."""

    reason: Text | None = None
    """Why nothing is advised."""
    modules: list[Text] = []
    """The modules of the best few groups."""
    measured: RestoredQuality | None = None
    modelopt: list[Text] = []
    """The same modules as patterns of the quantizers to disable."""
    llmcompressor: list[Text] = []
    """The same modules as entries of `ignore`."""
    ranking: list[RankedGroup] = []
    """The best hundred groups, by the KL divergence that each would win back for the bytes that it adds."""
