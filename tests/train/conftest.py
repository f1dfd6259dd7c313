import pytest
import torch

from tests.train import own


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """Runs here are compared bit for bit with runs in other processes, which get one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _loopback_needs_no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def trouble(monkeypatch):
    """Plan an accident for a training pass of `own.troubled_loss`, counted from now; or call it off."""

    def plan(kind="none", at=0):
        own.calls = 0
        monkeypatch.setenv("TROUBLE", f"{kind} 0 {at}")

    return plan
