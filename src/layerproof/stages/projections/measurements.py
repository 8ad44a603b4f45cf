"""What is measured of each matrix. No rule has been applied yet, so this is what is cached."""

from typing import NamedTuple

from pydantic import BaseModel

from layerproof.checkpoint.recipe import Recipe
from layerproof.core.findings import Finding
from layerproof.core.identity import KernelIdentity
from layerproof.formats.nvfp4.format import BLOCK
from layerproof.stages.projections.limits import ABSURD_IN_MATRIX

MAX_LOCATIONS = 3  # a message gives the coordinates of this many places


class Locations(NamedTuple):
    """Places in a matrix: how many, and where the first few are."""

    total: int = 0
    first: tuple[tuple[int, ...], ...] = ()

    def plus(self, other: "Locations") -> "Locations":
        return Locations(self.total + other.total, (*self.first, *other.first)[:MAX_LOCATIONS]) if other.total else self

    def describe(self, noun: str) -> str:
        places = ", ".join(str(place[0] if len(place) == 1 else list(place)) for place in self.first)
        return f"{self.total:,} {noun}{'s' * (self.total != 1)} (at {places}{', ...' * (self.total > MAX_LOCATIONS)})"


class ValueStats(NamedTuple):
    """What the scan finds in a matrix."""

    amax: float
    non_finite: Locations = Locations()  # block scales of NVFP4; elements of any other format
    negative_scales: Locations = Locations()  # of AWQ's factors, the zeros too
    zero_rows: Locations = Locations()
    wiped_rows: Locations = Locations()  # zero rows whose codes and scales contradict each other
    wiped_blocks: Locations = Locations()  # codes all zero, under a scale that was made for other values
    faint_blocks: int = 0  # whose largest code is under 3, though their scale could have been smaller
    largest_scale: float = 0.0
    quiet_row: float = 0.0  # a quarter of the rows stay under this magnitude; not measured of NVFP4
    subnormal_scales: tuple[int, ...] = ()  # of blocks that are not zero: how many have 1, 2, ... 7 x MIN_SCALE

    @property
    def is_valid(self) -> bool:
        return not (self.non_finite.total or self.negative_scales.total) and 0 < self.amax <= ABSURD_IN_MATRIX


class Diagnosis(NamedTuple):
    rule: str
    remedy: str  # reads on from "decodes to 20.5 dB"
    sqnr_db: float


class Blocks(NamedTuple):
    """Blocks of 16 in a matrix: how many, and the place of the first one's worst code."""

    total: int = 0
    row: int = 0
    column: int = 0


class Departures(NamedTuple):
    """The blocks that are not what rounding the source to nearest gives. Within each three, each holds the next."""

    inexact: Blocks = Blocks()  # a code is not the nearest under the stored scales
    moved: Blocks = Blocks()  # by more than arithmetic in BF16 explains
    wide: Blocks = Blocks()  # by over a quarter of a step
    not_exactly_max: Blocks = Blocks()  # the scale is not the nearest to the one that makes the largest value a 6
    not_max: Blocks = Blocks()  # by more than arithmetic in BF16 explains
    not_max_or_four: Blocks = Blocks()  # nor to the one that makes it a 4


class Proof(NamedTuple):
    """Every code and block scale of an NVFP4 matrix, held against its source."""

    departures: Departures
    inexact_codes: int
    near_codes: int  # those of them that arithmetic in BF16 could explain
    inexact_rows: int
    lost_blocks: int  # far from the source, and not because their scale was chosen to clip


class WrongBlocks(NamedTuple):
    """The blocks of a matrix that its checkpoint's way of rounding cannot have made."""

    blocks: int
    row: int  # this and the column are of the first
    column: int  # of a scale, its block's first
    is_scale: bool

    @property
    def place(self) -> str:
        if self.is_scale:
            return f"the scale of row {self.row}, columns {self.column} to {self.column + BLOCK - 1}"
        return f"the code at row {self.row}, column {self.column}"


class Proved(NamedTuple):
    """Of a matrix in which a flipped bit would show."""

    codes: int  # that are the nearest to the source's values
    damage: WrongBlocks | None


class Comparison(NamedTuple):
    """A matrix compared with its source."""

    sqnr_db: float
    gain: float  # the median row's; for a norm or a bias under AWQ, the median element's
    rescaled_sqnr_db: float  # with the best single factor divided out
    worst_row: int
    worst_row_db: float
    mismatches: Locations  # rows with a block, or in a plain tensor an element, that rounding cannot explain
    clipped_on_purpose: bool = False  # the gain is low or blocks are far, yet the codes are the nearest
    diagnosis: Diagnosis | None = None
    channels: Locations = Locations()  # under AWQ, the inputs whose factor is not undone by the tensor that feeds them
    proof: Proof | None = None
    recipe: Recipe | None = None  # its own, if it shows a looser one than the checkpoint as a whole


class KernelMeasurement(NamedTuple):
    error: float
    gain: float
    worst_row: float
    cosine: float
    mse: float
    amax: float
    allowance_used: float  # the share of the tolerance; named as in the report


class Measurement(NamedTuple):
    values: ValueStats
    global_scale: float | None = None
    input_scale: float | None = None
    comparison: Comparison | None = None
    kernel: KernelMeasurement | None = None


class LayerResult(BaseModel, ser_json_inf_nan="strings"):
    module: str
    digest: str = ""
    source_digests: dict[str, str] = {}  # by module
    measurements: list[Measurement] = []  # one for each matrix of the job, in order
    peak_vram_gb: float | None = None
    kernel: KernelIdentity | None = None
    kernel_findings: list[Finding] = []
    kernel_not_checked: str | None = None  # why projections that should have gone through the kernel did not
    unfinished: str | None = None
    reused: bool = False
