"""The measurements behind the findings: what the tables, heat maps and charts are drawn from."""

from pydantic import BaseModel, ConfigDict, JsonValue

from layerproof.stages import Stage


class Measurement(BaseModel):
    """None means "not measured". A measured NaN or infinity is kept, and spelled as a string in JSON."""

    model_config = ConfigDict(ser_json_inf_nan="strings")


class ProjectionRow(Measurement):
    """One weight matrix; a stack of experts gives a row for each."""

    name: str
    layer: int | None  # None outside the decoder's layers
    projection: str  # the same in every layer and expert: "self_attn.q_proj", "mlp.experts.up_proj"
    expert: int | None = None
    format: str
    rows: int
    columns: int
    global_scale: float | None = None  # as a multiplier, whatever the dialect
    input_scale: float | None = None
    weight_amax: float | None = None
    bad_values: int = 0  # NaN or negative block scales, or non-finite elements
    zero_rows: int = 0
    # Against the source model.
    sqnr_db: float | None = None
    gain: float | None = None
    worst_row_db: float | None = None
    # The kernel's output against the reference's.
    kernel_error: float | None = None
    kernel_gain: float | None = None
    kernel_worst_row: float | None = None
    kernel_cosine: float | None = None
    kernel_mse: float | None = None
    kernel_amax: float | None = None
    kernel_allowance_used: float | None = None
    faults: list[str] = []  # the rules that it breaks


class KernelIdentity(BaseModel, frozen=True):
    name: str
    origin: str  # built in, a hub repo, a folder or a module
    version: str  # a commit, or a digest of the code


class KernelCase(Measurement):
    stage: Stage
    kernel: str
    case: str
    passed: bool
    allowance_used: float | None = None  # above 1 fails
    metrics: dict[str, JsonValue] = {}
    repeat: str = ""  # the command that runs this case alone


class GeneratedText(Measurement):
    prompt: str
    streamed: str
    reference: str | None  # None when there was no full load


class LayerDrift(Measurement):
    """Relative L2 errors of a layer's output against the source model's."""

    layer: int
    own_error: float  # given the source's input
    drift: float  # given its own model's input, so with all earlier errors
