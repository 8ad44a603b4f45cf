"""Where a checkpoint's bytes are and what they are called."""
