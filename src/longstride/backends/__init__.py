"""Runs a rule over lists of tensors. Private; `docs/architecture.md` is the map."""

import os

FIRST_PROCESS = os.getpid()
"""Any other process is a forked child, in which OpenMP would wait for ever on its parent's threads."""
