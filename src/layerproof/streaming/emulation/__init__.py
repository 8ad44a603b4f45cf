"""Makes a streamed model compute as an engine would on some GPU, on any device.

quantisation = Quantisation(checkpoint)
emulator = Emulator(streamed, quantisation)
with emulator.applying(quantisation.served_by(target.engine, target.gpu)):
    ...
"""

from layerproof.streaming.emulation.emulator import Emulator, Observer
from layerproof.streaming.emulation.options import WEIGHTS_ONLY, Emulation, Rounding
from layerproof.streaming.emulation.quantisation import Quantisation
from layerproof.streaming.emulation.quantiser import Quantiser

__all__ = ["WEIGHTS_ONLY", "Emulation", "Emulator", "Observer", "Quantisation", "Quantiser", "Rounding"]
