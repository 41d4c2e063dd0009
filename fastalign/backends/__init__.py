"""Kernels behind one small interface, and the choice among them. Not part of the public API."""
