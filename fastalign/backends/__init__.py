"""Kernels behind one small interface, and the choice among them. Not part of the public API."""

import os

#: Differs from `os.getpid()` in a process that was forked since the package was imported.
IMPORTING_PROCESS = os.getpid()
