"""What is compared with what, and the ratio of times that we aim for."""

from collections.abc import Sequence
from typing import NamedTuple


class Comparison(NamedTuple):
    """Our time divided by the time of the fastest of `peers`.

    Attributes:
        cpu, gpu: The highest ratio that meets the target, if there is one.
        cpu_out_of_cache: The CPU's target for BERT, whose tensors do not fit in the cache, if it differs.
    """

    ours: str
    peers: tuple[str, ...]
    cpu: float | None = None
    gpu: float | None = None
    cpu_out_of_cache: float | None = None

    @property
    def against(self) -> str:
        return self.peers[0] if len(self.peers) == 1 else f"{self.peers[0].split(',')[0]}, faster path"

    def target(self, model: str, device: str) -> float | None:
        if device != "cpu":
            return self.gpu
        return self.cpu_out_of_cache or self.cpu if model == "bert-base" else self.cpu


def names_in(comparisons: Sequence[Comparison]) -> list[str]:
    """Each contender once, in the order of its first appearance."""
    return list(dict.fromkeys(name for each in comparisons for name in (each.ours, *each.peers)))


def _both_paths(name: str) -> tuple[str, str]:
    return f"{name}, loop", f"{name}, foreach"


_FUSED_SGD, _FUSED_ADAMW = ("torch SGD, fused",), ("torch AdamW, fused",)

# The contenders of a suite are in memory together, and take turns.
SUITES = [
    [
        Comparison("SGD", _FUSED_SGD, 1.0, 0.8),
        Comparison("SGD", ("torch SGD, foreach",)),
        Comparison("LARS", _FUSED_SGD, 1.15, 1.5, 1.35),
        Comparison("LARC", _FUSED_SGD, 1.15, 1.5, 1.35),
        Comparison("LARS", ("SGD",)),
        Comparison("norms alone", ("SGD",)),
        Comparison("LARS", _both_paths("timm Lars"), 1 / 2, 1 / 3),
        Comparison("LARS", ("timm Lars, compiled",), 1.0),
        Comparison("LARS", ("optax lars",), 1.0),
    ],
    [
        Comparison("Adam", ("torch Adam, fused",)),
        Comparison("AdamW", _FUSED_ADAMW, 1.0, 0.8),
        Comparison("AdamW", ("torch AdamW, foreach",)),
        Comparison("AdamW, clip", ("torch clip, then AdamW",), 1 / 1.2),
        Comparison("AdamW, bfloat16", ("AdamW",), 1.0),
    ],
    [
        Comparison("LAMB", _FUSED_ADAMW, 1.15, 1.5, 1.35),
        Comparison("LAMB", ("AdamW",)),
        Comparison("LAMB, bfloat16", ("LAMB",), 1.0),
        Comparison("LAMB", _both_paths("timm Lamb"), 1 / 2, 1 / 3),
        Comparison("LAMB", ("timm Lamb, compiled",), 1.0),
        Comparison("LAMB", ("optax lamb",), 1.0),
        Comparison("LAMB", ("apex FusedLAMB",)),
    ],
    [
        Comparison("a user's LAMB", ("LAMB",), 1.1, 1.1),
        Comparison("a user's LAMB", ("its function, compiled",), 0.5, 0.5),
    ],
    [
        Comparison("RMSprop", _both_paths("torch RMSprop"), 1 / 4),
        Comparison("RMSprop, TensorFlow", _both_paths("timm RMSpropTF"), 1 / 4, 1 / 3),
        Comparison("RMSprop, TensorFlow", ("timm RMSpropTF, compiled",), 1.0),
        Comparison("RMSprop, TensorFlow", ("optax rmsprop",), 1.0),
    ],
]

OVERHEAD = [Comparison("AdamW", _FUSED_ADAMW, 0.5)]
EXPERTS = [Comparison("AdamW", _FUSED_ADAMW, 1.0, 1.0)]
TENFOLD = [Comparison("LAMB", ("a tenth of it",), 11.0)]
WHOLE_STEP = [Comparison("AdamW", _FUSED_ADAMW, 1.0)]
NOISE_SCALE = [Comparison("with NoiseScale", ("without",), 1.03)]
SHARE_OF_STEP = [Comparison("LARS", _both_paths("timm Lars"))]
SHARDED = [Comparison("LAMB", _both_paths("timm Lamb"), 1 / 5, 1 / 5)]
UNDER_ZERO = [Comparison("LAMB", _FUSED_ADAMW, 1.5, 1.5)]

_INT8 = "AdamW, int8 state"
INT8 = [
    Comparison(_INT8, ("AdamW",), 1.5, 1.0),
    Comparison(_INT8, ("torchao AdamW8bit",), 1.0),
    Comparison(_INT8, ("bitsandbytes AdamW8bit",), 1.0),
    Comparison(_INT8, ("flashoptim FlashAdamW",), gpu=1.0),
    Comparison("AdamW, bfloat16 state", ("AdamW",)),
    Comparison("LAMB, int8 state", ("LAMB",)),
]

MUON = [Comparison("Muon", ("torch Muon",), 1.0, 1 / 8), Comparison("Muon", ("timm Muon",), 1.0)]
MUON_ON_DEVICE = [Comparison("Muon", ("torch Muon",), gpu=1 / 4)]
ONE_RANK = "Muon on one rank"
MUON_ON_RANKS = [Comparison(name, (ONE_RANK,), 1 / 1.6) for name in ("Muon, sharded", "Muon, replicated")]

COMMAND, EAGER_LOOP, GRAPH_LOOP = "longstride train", "a bare eager loop", "a bare graph loop"
TRAINER = [Comparison(COMMAND, (EAGER_LOOP,), 1.1), Comparison(COMMAND, (GRAPH_LOOP,), gpu=1 / 0.85)]
AUGMENTING = [Comparison("a batch at once", ("an example at a time",), 1 / 5)]

ALL_LOGITS, TRANSFORMERS_TRAINER = "a bare loop with all the logits", "transformers' Trainer"
AGAINST_ALL_LOGITS = Comparison(COMMAND, (ALL_LOGITS,), gpu=1.0)
AGAINST_TRAINER = Comparison(COMMAND, (TRANSFORMERS_TRAINER,), 1 / 1.3)
# The most peak memory of a language model's run: in GiB on a CPU, and as a share of the peer's memory on a GPU.
MOST_GIB_ON_CPU, SHARE_OF_GIB_ON_GPU = 2.4, 0.5

TOKENISING = [
    Comparison("longstride", ("datasets.map, one process", "datasets.map, a process for each core"), 1.0, 1.0)
]

_DDP_16, _ZERO2_16 = "ddp, reduced in bfloat16", "zero2, reduced in bfloat16"
# The recipe's keys of each contender.
STRATEGIES = {
    **{name: {"strategy": name} for name in ("ddp", "zero2", "fsdp")},
    _DDP_16: {"strategy": "ddp", "reduce_dtype": "bfloat16"},
    _ZERO2_16: {"strategy": "zero2", "reduce_dtype": "bfloat16"},
}
EXCHANGE = [Comparison(_DDP_16, ("ddp",)), Comparison("zero2", ("fsdp",)), Comparison(_ZERO2_16, ("fsdp",))]
SLOW_LINK = [Comparison(_ZERO2_16, ("fsdp",), 1 / 4)]
# The most bytes that each of two ranks sends for each weight in an update.
BYTES_PER_WEIGHT = {_DDP_16: 2.15, "zero2": 5.2, _ZERO2_16: 3.2}

EMPTY = "an empty step"
# The most kernel launches and uploads in a step without gradient clipping.
LAUNCHES, UPLOADS = {"SGD": 2, "AdamW": 2, "LARS": 4, "LAMB": 4, "Muon": 8}, 1
