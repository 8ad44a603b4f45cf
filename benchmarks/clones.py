"""The other release that a benchmark is compared with."""

import argparse
from pathlib import Path


def clone(text: str) -> Path:
    """For argparse. With any other folder on its path, Python would quietly import this release again."""
    if not Path(text, "src/layerproof").is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not the top of a clone of layerproof")
    return Path(text).absolute()
