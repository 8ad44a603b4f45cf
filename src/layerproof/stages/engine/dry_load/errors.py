"""What the engine stage must know of an exception, to tell a refusal from an accident."""

import sys
import traceback
from pathlib import Path
from typing import Any

SCRIPT = f"{Path(__file__).parent}/"


def describe(error: BaseException) -> dict[str, Any]:
    frames = traceback.extract_tb(error.__traceback__)
    if inner := _raised_in_validator(error):
        error = inner
        frames += traceback.extract_tb(error.__traceback__)
    vllm, torch = (_folder_of(package) for package in ("vllm", "torch"))
    last = frames[-1]
    places = {"vllm": vllm, "torch": torch, "script": SCRIPT}
    is_check = isinstance(error, AssertionError) or type(error).__name__.endswith("ValidationError")
    return {
        "type": type(error).__name__,
        "text": str(error),
        "causes": _causes(error),
        "file": next((each.filename.removeprefix(vllm) for each in reversed(frames) if vllm in each.filename), ""),
        "raised_in": next((place for place, folder in places.items() if last.filename.startswith(folder)), "library"),
        "on_purpose": is_check or (last.line or "").startswith("raise "),
    }


def _raised_in_validator(error: BaseException) -> BaseException | None:
    """vLLM's configs are pydantic's dataclasses, which wrap what is raised in them."""
    if type(error).__name__ != "ValidationError" or not hasattr(error, "errors"):
        return None
    inner = error.errors()[0].get("ctx", {}).get("error")
    return inner if isinstance(inner, BaseException) else None


def _folder_of(package: str) -> str:
    return f"{Path(getattr(sys.modules.get(package), '__file__', None) or '/not/imported').parent}/"


def _causes(error: BaseException) -> list[str]:
    return [type(error.__cause__).__name__, *_causes(error.__cause__)] if error.__cause__ else []
