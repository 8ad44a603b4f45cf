"""Plain functions from inputs and settings to findings, one file a question."""
