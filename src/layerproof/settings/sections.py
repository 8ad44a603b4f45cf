"""The sections of the settings: storage, one for each group of stages, and the flows' own."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    field_validator,
)

from layerproof.checkpoint.recipe import Recipe
from layerproof.core.paths import expanded
from layerproof.settings.fields import AnyCase, CommaSeparated, Gigabytes, LocalPath, Section


def _anchored(ref: str) -> str:
    """A path is made absolute, because a deployed run starts in a temporary folder."""
    is_path = ref.startswith((".", "~")) or ref.endswith(".py") or ("/" in ref and Path(ref).exists())
    return str(expanded(ref).absolute()) if is_path else ref


def _repo(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise ValueError(f"'{name}' is not a hub repo. Give org/name, with no version")
    return name


KernelRef = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), AfterValidator(_anchored)]


class KernelSettings(Section):
    linear: KernelRef = "auto"
    """The NVFP4 linear kernel: `triton`, `torch`, `humming`, `scaled-mm`, `emulated-w4a4`, a `kernels` repo with
    its version (org/name@1), a folder, a file or a module. `auto` is `triton` on a GPU with a C compiler, and
    `torch` elsewhere."""
    mla: KernelRef = "auto"
    """The MLA kernel: `flash-mla`, `portable`, or a repo, folder, file or module. `auto` is `flash-mla` on Hopper
    and `portable` elsewhere."""
    trusted_repos: Annotated[list[Annotated[str, AfterValidator(_repo)]], CommaSeparated] = []
    """Kernel repos (org/name) whose code may run though the hub does not mark their publisher as trusted."""
    repeats: Annotated[int, Field(ge=2)] = 1000
    """How often the MLA and linear kernels get the same input. 1000 calls miss a race of 1% once in 23,000 runs."""
    rung_seconds: PositiveFloat = 1
    """The search for attention's longest length runs no full call that would take longer than this. On a GPU, it
    then goes on for chunked attention with the first chunk alone."""
    timeout_seconds: PositiveFloat = 600
    """A kernel that takes longer than this over one step is taken to hang."""
    reuse: bool = True
    """Reuse the results of the same kernel on the same kind of device with the same settings. If not, layers with
    NVFP4 projections are measured afresh too."""


class EngineSettings(Section):
    python: LocalPath | None = None
    """The Python interpreter of your vLLM, whose loader is then asked. Without it, the `engine` stage is skipped."""
    timeout_seconds: PositiveFloat = 1800
    """The longest that the loader may take for one target."""
    memory_gb: Annotated[Gigabytes, Field(gt=0)] = 16
    """The most host memory that it may use."""


class StorageSettings(Section):
    delete_original: bool = False
    """Free a download's files as their shards are verified. Never touches a local folder or the hub cache."""
    budget_gb: Gigabytes | None = None
    """After sharding, prune the least recently used downloads, shards and cached results down to this size."""


if TYPE_CHECKING:
    RecipeChoice = str
else:
    RecipeChoice = Literal["auto", *map(str, Recipe)]


class ProjectionSettings(Section):
    kernel_experts: Annotated[NonNegativeInt | Literal["all"], AnyCase] = 16
    """How many of a layer's experts go through the linear kernel. Dense projections always do."""
    seed: int = 0
    """Chooses those experts and the kernel's inputs."""
    recipe: Annotated[RecipeChoice, AnyCase] = "auto"
    """How the weights were quantised, which sets how far from the source they may be. `auto` asks the weights."""


# A layer of an 870 GB checkpoint is 14 GB, and progress is reported after each. An hour reads one at 4 MB/s.
TIMEOUT_SECONDS = 3600


class GenerationSettings(Section):
    prompts: list[Annotated[str, Field(min_length=1)]] = Field(
        default=["The capital of France is", "def fibonacci(n):"], min_length=1
    )
    """Run as one batch, so that one pass over the weights serves them all."""
    max_new_tokens: PositiveInt = 12
    """How many tokens each prompt gets. Each costs one pass over the weights."""
    host_memory_gb: Gigabytes = 0
    """Host memory in which weights may stay pinned between tokens, and from which a GPU copies them fastest."""
    stock_airllm: bool = False
    """Stream with AirLLM as it is shipped, in place of layerproof's subclass. For dense, unquantised models."""
    compression: Annotated[Literal["4bit", "8bit"] | None, AnyCase] = None
    """AirLLM's own lossy compression, which implies `stock_airllm`. Needs a GPU and bitsandbytes."""
    max_compression_kl: PositiveFloat = 1.0
    """With `compression`, the highest mean KL divergence from the full load that passes, in nats."""
    timeout_seconds: PositiveFloat = TIMEOUT_SECONDS
    """How long the stage may go without progress, such as finishing a layer, before its worker is killed."""

    @property
    def uses_stock_airllm(self) -> bool:
        return self.stock_airllm or self.compression is not None


class QualitySettings(Section):
    text: LocalPath | None = None
    """A UTF-8 file to measure on, in place of the built-in prose, code, chat and numbers."""
    tokens: Annotated[int, Field(ge=64)] | None = None
    """The most tokens to measure on: by default one context's, and at least 1,024. A longer text is sampled evenly."""
    context: Annotated[int, Field(ge=64)] | None = None
    """The context to measure at, up to the model's own: by default 4,096 tokens on a GPU and 1,024 on a CPU."""
    max_kl: PositiveFloat = 1.0
    """The highest mean KL divergence from the source that passes, in nats. Healthy NVFP4 stays under 0.5."""
    max_layer_error: PositiveFloat = 0.5
    """The highest relative error that one layer may add to the source's hidden state. Healthy NVFP4 stays under 0.2."""
    min_top1_agreement: Annotated[float, Field(ge=0, le=1)] | None = None
    """The lowest share of tokens at which both models must make the same first choice."""
    advice: bool = False
    """Find out what to keep in BF16, which takes three more passes over the source and two over the checkpoint."""
    advice_groups: PositiveInt = 16
    """The most groups of projections to advise keeping."""
    advice_growth: PositiveFloat = 0.1
    """The most that they may add, as a share of the checkpoint's size. The best is advised even if it adds more."""
    timeout_seconds: PositiveFloat = TIMEOUT_SECONDS
    """How long the stage may go without progress, such as finishing a layer, before its worker is killed."""


class ServingSettings(Section):
    endpoint: str | None = None
    """The URL of a running vLLM or SGLang server, whose key goes in LAYERPROOF_ENDPOINT_KEY. Without this or
    `command`, the `serving` stage is skipped."""
    command: list[str] | None = None
    """With no `endpoint`, a command that serves the folder `{model}` on 127.0.0.1 at `{port}`. No shell reads it."""
    model: str | None = None
    """The server's name for the model, if it offers several."""
    kv_cache_dtype: Annotated[Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"], AnyCase] = "auto"
    """The KV cache that the server is meant to have. `auto` is 16 bits, or what the checkpoint declares."""
    tokens: Annotated[int, Field(ge=256, le=131_072)] | None = None
    """How many tokens are compared: in one context, or in several if the server's or the model's is shorter. By
    default 4096 if our own pass is on a GPU, and 1024 on a CPU."""
    top_logprobs: PositiveInt = 20
    """How many of the server's likeliest tokens are compared at each position."""
    seed: int = 0
    """Chooses the text, and the tokens that the server samples."""
    start_seconds: PositiveFloat = 3600
    """How long `command`'s server may take to load the model."""
    timeout_seconds: PositiveFloat = 1800
    """How long the server may take over one request, and our own pass over one layer."""

    # Settings are recorded with the run, so none may hold a secret, and no message here repeats its value.

    @field_validator("endpoint")
    @classmethod
    def _is_a_plain_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if re.search("[@?#]", url):
            raise ValueError("give the URL with no password or query, and the key in LAYERPROOF_ENDPOINT_KEY")
        try:
            parts = urlsplit(url := url.strip())
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url or not url.isprintable() or " " in url:
            raise ValueError("give a URL such as http://localhost:8000")
        return re.sub(r"/v1(/models|(/chat)?/completions)?$", "", url.rstrip("/"))

    @field_validator("command", mode="before")
    @classmethod
    def _as_words(cls, command: object) -> object:
        if isinstance(command, list):
            return [str(word) if isinstance(word, int | float) else word for word in command]
        return shlex.split(command) if isinstance(command, str) else command

    @field_validator("command")
    @classmethod
    def _starts_a_server(cls, command: list[str] | None) -> list[str] | None:
        line = " ".join(command or ())
        if re.search(r"api[-_]key[= ]+[^$\s\"]", line, re.IGNORECASE):
            raise ValueError("reports record the command, so it may hold no key. Its server needs none on 127.0.0.1")
        if command is not None and not ("{model}" in line and "{port}" in line):
            raise ValueError("it needs {model} and {port}, as in: vllm serve {model} --host 127.0.0.1 --port {port}")
        return command


class FlowSettings(Section):
    retries: NonNegativeInt = 3
    """How often a task is tried again after an infrastructure failure. A finding is never retried."""
    retry_delay_seconds: NonNegativeFloat = 5
    """The wait before the first retry. Each later wait is twice the last."""
    notify: str | None = None
    """A Prefect notification block, as TYPE/NAME, to notify of every run that does not pass."""
    ray_address: str | None = None
    """A running Ray cluster for the layer tasks, as HOST:PORT or ray://HOST:PORT. Its nodes share LAYERPROOF_HOME."""

    @field_validator("notify")
    @classmethod
    def _names_a_block(cls, block: str | None) -> str | None:
        if block is not None and not re.fullmatch(r"[a-z0-9-]+/[a-z0-9-]+", block):
            raise ValueError(f"'{block}' is not TYPE/NAME, such as slack-webhook/releases")
        return block

    @field_validator("ray_address")
    @classmethod
    def _names_a_cluster(cls, address: str | None) -> str | None:
        # Given "auto" or "local", Ray would start a cluster of its own.
        if address is not None and not re.fullmatch(r"(ray://)?[^/\s]+:\d+", address):
            raise ValueError(f"'{address}' is not HOST:PORT or ray://HOST:PORT")
        return address
