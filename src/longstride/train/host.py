"""The global state of torch, NumPy and Python that data sets depend on."""

import random
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch


def seed_host(seed: int) -> None:
    """Seed the three generators that data sets and models draw from on the CPU."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def on_host() -> AbstractContextManager[Any]:
    """Make tensors on the CPU, even if the user's code has set another default device."""
    # The context slows every call into torch, so it is entered only where it changes something.
    # A new tensor shows the default device. torch 2.9's `get_default_device` raises once one has been unset.
    return nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
