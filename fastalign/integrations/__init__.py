"""Adapters for other libraries: `hf`, `trl` and `verl`. Each is imported only on request."""
