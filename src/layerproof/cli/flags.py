"""The flags that commands share. Each overrides one setting; the defaults live with the settings."""

from dataclasses import dataclass, fields
from typing import Annotated, Any

from cyclopts import Parameter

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


@Parameter(name="*")
@dataclass(kw_only=True)
class Flags:
    config: Annotated[str | None, Parameter(help="A profile (quick, standard, nightly) or a YAML file.")] = None
    out: Annotated[str | None, Parameter(help="Write the report's files to this folder.")] = None
    set: Annotated[list[str] | None, Parameter(help="Any setting, as KEY=VALUE: quality.max_kl=0.2. Repeatable.")] = (
        None
    )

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
    device: Annotated[str | None, Parameter(help="auto, cpu, cuda or cuda:N.")] = None
    linear_kernel: Annotated[
        str | None, Parameter(help="The NVFP4 linear kernel: a built-in name, a kernels repo, a folder or a module.")
    ] = None


@dataclass(kw_only=True)
class TargetFlags(Flags):
    target: Annotated[list[str] | None, Parameter(help="ENGINE:GPU[:tpN][:ep], such as vllm:h100. Repeatable.")] = None
    engine_python: Annotated[str | None, Parameter(help="The Python of your vLLM, whose loader is then asked.")] = None

    def settings(self) -> Settings:
        settings = super().settings()
        asked = [stage for flag, stage in STAGE_OF.items() if getattr(self, flag, None) is not None]
        added = [stage for stage in asked if stage not in settings.stages]
        return settings.model_copy(update={"stages": [*settings.stages, *added]}) if added else settings


@dataclass(kw_only=True)
class InspectFlags(TargetFlags):
    revision: Annotated[str | None, Parameter(help="The branch, tag or commit of a hub model.")] = None
    source: Annotated[str | None, Parameter(help="The model that it was quantised from, or auto: its card's.")] = None


@dataclass(kw_only=True)
class StageFlags(DeviceFlags):
    stages: Annotated[str | None, Parameter(help="The stages to run, separated by commas.")] = None


@dataclass(kw_only=True)
class CheckFlags(InspectFlags, StageFlags):
    pass


@dataclass(kw_only=True)
class KernelFlags(StageFlags):
    mla_kernel: Annotated[str | None, Parameter(help="The MLA decode kernel, given in the same ways.")] = None
    max_vram_gb: Annotated[str | None, Parameter(help="The GPU memory for generation, quality and attention.")] = None


@dataclass(kw_only=True)
class RunFlags(TargetFlags, KernelFlags):
    prompt: Annotated[list[str] | None, Parameter(help="A prompt to generate from. Repeatable.")] = None
    max_new_tokens: Annotated[int | None, Parameter(help="How many tokens to generate.")] = None
    compression: Annotated[str | None, Parameter(help="4bit or 8bit: AirLLM's own lossy compression.")] = None
    keep_going: Annotated[bool | None, Parameter(help="Run the model even after errors.")] = None


@dataclass(kw_only=True)
class ValidateFlags(CheckFlags, RunFlags):
    delete_original: Annotated[bool | None, Parameter(help="Free the download as its shards are verified.")] = None
    trust_remote_code: Annotated[bool | None, Parameter(help="Let the checkpoint's own code run.")] = None
    endpoint: Annotated[str | None, Parameter(help="The URL of a vLLM or SGLang server to hold against it.")] = None
