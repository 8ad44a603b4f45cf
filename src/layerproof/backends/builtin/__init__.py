"""The kernels that have a built-in name, each a module that follows the protocol in docs/own-kernel.md."""
