"""Says whether an LLM checkpoint is safe to serve and, if not, which tensor or kernel is at fault."""

__version__ = "0.2.0"
