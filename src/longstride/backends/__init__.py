"""The three ways to run a rule over tensors. Private; `protocol.py` says what each provides."""

import os

FIRST_PROCESS = os.getpid()
"""Any other process is a forked child, in which OpenMP would wait for ever on its parent's threads."""
