"""The copy: a draft that points at the original's bytes, edits to it, and its writer. Nothing here knows a fault."""
