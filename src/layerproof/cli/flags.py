"""The flags that commands share. Each overrides one setting; the defaults live with the settings."""

from dataclasses import dataclass, fields
from typing import Annotated, Any

from cyclopts import Group, Parameter

from layerproof.core.stages import Stage
from layerproof.settings import Settings, load_settings
from layerproof.settings.loading import merged, parse_assignment

Model = Annotated[
    str, Parameter(help="org/name, org/name@rev, a hub URL, s3://bucket/prefix, a folder, or a file in it.")
]

# Flags whose setting has another name.
SETTING_OF = {
    "target": "targets",
    "engine_python": "engine.python",
    "endpoint": "serving.endpoint",
    "linear_kernel": "kernels.linear",
    "mla_kernel": "kernels.mla",
    "prompt": "generation.prompts",
    "max_new_tokens": "generation.max_new_tokens",
    "compression": "generation.compression",
    "delete_original": "storage.delete_original",
}
# Flags that ask for a stage.
STAGE_OF = {"engine_python": Stage.ENGINE, "endpoint": Stage.SERVING}

# The panels of --help, in their order.
MODEL, SERVING, RUN, DEVICE, GENERATION = (
    Group(title, sort_key=place)
    for place, title in enumerate(("The model", "Where it is served", "The run", "Device and kernels", "Generation"))
)


def _flag(group: Group, metavar: str | None, help: str) -> Parameter:
    return Parameter(group=group, metavar=metavar, help=help)


@Parameter(name="*")
@dataclass(kw_only=True)
class Flags:
    config: Annotated[
        str | None, _flag(RUN, "FILE", "A YAML file of settings, or a profile: quick, standard or nightly.")
    ] = None
    out: Annotated[str | None, _flag(RUN, "DIR", "Write the report's files to this folder.")] = None
    set: Annotated[
        list[str] | None, _flag(RUN, "KEY=VALUE", "Any setting, such as quality.max_kl=0.2. Repeatable.")
    ] = None

    def overrides(self) -> dict[str, Any]:
        """The flags that were given, in the shape of the settings. A named flag wins over `--set`."""
        named = (flag.name for flag in fields(self) if flag.name not in ("config", "set"))
        given = [(SETTING_OF.get(name, name), value) for name in named if (value := getattr(self, name)) is not None]
        overrides: dict[str, Any] = {}
        for path, value in (*map(parse_assignment, self.set or ()), *given):
            for key in reversed(path.split(".")):
                value = {key: value}
            overrides = merged(overrides, value)
        return overrides

    def settings(self) -> Settings:
        return load_settings(self.config, self.overrides())


@dataclass(kw_only=True)
class DeviceFlags(Flags):
    device: Annotated[str | None, _flag(DEVICE, "DEVICE", "auto, cpu, cuda or cuda:N.")] = None
    linear_kernel: Annotated[
        str | None,
        _flag(DEVICE, "KERNEL", "The NVFP4 linear kernel: a built-in name, a kernels repo, a path or a module."),
    ] = None


@dataclass(kw_only=True)
class TargetFlags(Flags):
    target: Annotated[
        list[str] | None, _flag(SERVING, "TARGET", "ENGINE:GPU[:tpN][:ep], such as vllm:h100. Repeatable.")
    ] = None
    engine_python: Annotated[
        str | None, _flag(SERVING, "PATH", "The Python of your vLLM, whose loader is then asked. Needs no GPU.")
    ] = None

    def settings(self) -> Settings:
        settings = super().settings()
        asked = [stage for flag, stage in STAGE_OF.items() if getattr(self, flag, None) is not None]
        added = [stage for stage in asked if stage not in settings.stages]
        return settings.model_copy(update={"stages": [*settings.stages, *added]}) if added else settings


@dataclass(kw_only=True)
class InspectFlags(TargetFlags):
    revision: Annotated[str | None, _flag(MODEL, "REV", "The branch, tag or commit of a hub model.")] = None
    source: Annotated[
        str | None, _flag(MODEL, "MODEL", "The model that it was quantised from, or auto for its card's base_model.")
    ] = None


@dataclass(kw_only=True)
class StageFlags(DeviceFlags):
    stages: Annotated[str | None, _flag(RUN, "NAMES", "The stages to run, such as structure,projections.")] = None


@dataclass(kw_only=True)
class CheckFlags(InspectFlags, StageFlags):
    pass


@dataclass(kw_only=True)
class KernelFlags(StageFlags):
    mla_kernel: Annotated[str | None, _flag(DEVICE, "KERNEL", "The MLA decode kernel, given in the same ways.")] = None
    max_vram_gb: Annotated[
        str | None, _flag(DEVICE, "GB", "The most GPU memory for generation, quality and attention.")
    ] = None


@dataclass(kw_only=True)
class RunFlags(TargetFlags, KernelFlags):
    prompt: Annotated[list[str] | None, _flag(GENERATION, "TEXT", "A prompt to generate from. Repeatable.")] = None
    max_new_tokens: Annotated[int | None, _flag(GENERATION, "N", "How many tokens to generate.")] = None
    compression: Annotated[str | None, _flag(GENERATION, "BITS", "AirLLM's lossy compression: 4bit or 8bit.")] = None
    keep_going: Annotated[bool | None, _flag(RUN, None, "Run the model even after errors.")] = None


@dataclass(kw_only=True)
class ValidateFlags(CheckFlags, RunFlags):
    delete_original: Annotated[bool | None, _flag(MODEL, None, "Free the download as its shards are verified.")] = None
    trust_remote_code: Annotated[bool | None, _flag(MODEL, None, "Let the checkpoint's own code run.")] = None
    endpoint: Annotated[
        str | None, _flag(SERVING, "URL", "A running vLLM or SGLang server, whose answers are then checked.")
    ] = None
