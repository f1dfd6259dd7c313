"""The ways to spread a model over the ranks. `base.Strategy` lists what each way has to decide."""

from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.strategies.base import Strategy, StrategyOptions
from longstride.train.distributed.strategies.ddp import DDP
from longstride.train.distributed.strategies.fsdp import FSDP
from longstride.train.distributed.strategies.zero2 import ZeRO2

STRATEGIES: dict[str, type[Strategy]] = {"ddp": DDP, "zero2": ZeRO2, "fsdp": FSDP}


def choose_strategy(name: str, cluster: Cluster, options: StrategyOptions) -> Strategy:
    """A single process has nothing to spread, whichever strategy the recipe names."""
    return (STRATEGIES[name] if cluster.world_size > 1 else Strategy)(cluster, options)
