"""Large-batch training for PyTorch: fused layer-wise optimizers and exact schedules."""

from longstride import mlperf, ops, schedules
from longstride.advice import advise
from longstride.noise import NoiseScale
from longstride.optim.adam import Adam, AdamW
from longstride.optim.ademamix import AdEMAMix
from longstride.optim.decorator import optimizer
from longstride.optim.groups import param_groups
from longstride.optim.lamb import LAMB
from longstride.optim.lars import LARC, LARS
from longstride.optim.lion import Lion
from longstride.optim.muon import Muon
from longstride.optim.nadam import NAdam
from longstride.optim.novograd import NovoGrad
from longstride.optim.rmsprop import RMSprop
from longstride.optim.routing import muon_groups
from longstride.optim.sgd import SGD
from longstride.scheduler import Scheduler

__version__ = "0.3.0"

__all__ = [
    "LAMB",
    "LARC",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adam",
    "AdamW",
    "Lion",
    "Muon",
    "NAdam",
    "NoiseScale",
    "NovoGrad",
    "RMSprop",
    "Scheduler",
    "advise",
    "mlperf",
    "muon_groups",
    "ops",
    "optimizer",
    "param_groups",
    "schedules",
]
