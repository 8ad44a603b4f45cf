"""The ways of serving that are measured, and which of them the limits bind."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from layerproof.settings.targets import Target
from layerproof.streaming.emulation import WEIGHTS_ONLY, Emulation, Quantisation
from layerproof.streaming.emulation.kv_cache import caching_modules
from layerproof.streaming.plan import LoadPlan


@dataclass(frozen=True)
class Way:
    emulation: Emulation
    targets: tuple[str, ...]  # those that serve it so
    judged: bool

    def __str__(self) -> str:
        """Begins a sentence."""
        if self.targets:
            return f"As {' and '.join(self.targets)} will serve it ({self.emulation})"
        if self.emulation == WEIGHTS_ONLY:
            return "With quantised weights alone"
        only_fp4 = self.emulation == Emulation(fp4_activations=True)
        return "With activations quantised too" if only_fp4 else f"With {self.emulation}"


def ways_to_measure(quantisation: Quantisation, plan: LoadPlan, targets: Sequence[Target]) -> list[Way]:
    """The weights alone come first. With no target, Hopper's way and Blackwell's follow, and all are judged."""
    declared = quantisation.as_declared()
    served = {str(target): quantisation.served_by(target.engine, target.gpu) for target in targets}
    if not caching_modules(plan):  # no figure is given under the name of a cache that it does not have
        declared = replace(declared, kv_cache=None)
        served = {name: replace(emulation, kv_cache=None) for name, emulation in served.items()}
    emulations = [WEIGHTS_ONLY, *(served.values() or [replace(declared, fp4_activations=False)])]
    if declared.fp4_activations and not any(emulation.fp4_activations for emulation in emulations):
        emulations.append(declared)
    users = {each: tuple(name for name, used in served.items() if used == each) for each in emulations}
    return [Way(emulation, names, judged=bool(names) or not targets) for emulation, names in users.items()]
