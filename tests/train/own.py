"""A user's own models, data, losses and metrics, which recipes name as `tests.train.own:function`."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import longstride as ls

RANK = int(os.environ.get("RANK", 0))


def _points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 6, generator=generator)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def points(train=40, test=21):
    return _points(train, 0), _points(test, 1)


def regression():
    pairs = (split.tensors[0] for split in points())
    return tuple(TensorDataset(inputs, inputs.sum(1)) for inputs in pairs)


class Noisy:
    """Augments with all three of the generators that people use."""

    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        inputs, target = self.examples[index]
        return inputs + 0.1 * (torch.randn(6) + np.random.randn() + random.random()), target


def noisy_points(train=40, test=21, broken=()):
    """The training examples with the numbers in `broken` hold a NaN."""
    train_set, test_set = points(train, test)
    train_set.tensors[0][list(broken), 0] = torch.nan
    return Noisy(train_set), test_set


class Faulty(Noisy):
    """Its example 17 goes wrong in the way that `kind` names."""

    def __init__(self, examples, kind):
        self.examples, self.kind = examples, kind

    def __getitem__(self, index):
        inputs, target = self.examples[index]
        if self.kind == "unsendable":
            return inputs.as_subclass(Unsendable), target
        if index == 17:
            raise {"raise": KeyError, "stop": StopIteration}[self.kind]("example 17 is broken")
        return inputs, target


class Unsendable(torch.Tensor):
    def __reduce_ex__(self, protocol):
        raise OSError("shared memory is full")


def faulty_points(kind):
    train_set, test_set = points()
    return Faulty(train_set, kind), test_set


def randomly_split_points():
    return torch.utils.data.random_split(_points(61, 0), [40, 21])


def net(batch_norm=False, dropout=0.0, outputs=3, width=16):
    norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
    first = nn.Linear(6, width, bias=not batch_norm)
    return nn.Sequential(first, norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, outputs))


def partly_compiled_net():
    return nn.Sequential(torch.compile(net()), nn.Identity())


def timm_net():
    """Its batch norm has four dimensions and an activation inside it."""
    from timm.layers import BatchNormAct2d

    images = nn.Unflatten(1, (4, 2, 2))
    return nn.Sequential(nn.Linear(6, 16), images, BatchNormAct2d(4), nn.Flatten(), nn.Linear(16, 3))


class Blocks(nn.Module):
    """Large enough that FSDP2 shards its blocks apart, with a tied weight and one that is never used."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 320)
        self.blocks = nn.ModuleList(nn.Linear(320, 320) for _ in range(3))
        self.blocks[2].weight = self.blocks[1].weight
        self.unused = nn.Parameter(torch.ones(5))
        self.last = nn.Linear(320, 3)

    def forward(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            # A Linear layer's output for three dimensions is a view, and this changes it in place.
            hidden = hidden + block(hidden.unsqueeze(1)).tanh_().squeeze(1)
        return self.last(hidden)


class SelfChanging(nn.Module):
    """An Embedding with max_norm shortens the rows that it looks up, and each rank looks up others."""

    def __init__(self):
        super().__init__()
        self.table, self.last = nn.Embedding(500, 4, max_norm=0.1), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.last(self.table((inputs[:, 0] * 100).long() % 500))


def unseeded_net():
    """Its first weights come from a generator that the trainer knows nothing of."""
    model = net()
    nn.init.normal_(model[0].weight, generator=torch.Generator().manual_seed(RANK))
    return model


class WeightedLoss(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__(weight=torch.tensor([1.0, 2.0, 3.0]))


class Tempered(nn.Module):
    """A loss with a learnt temperature and learnt prototypes."""

    def __init__(self):
        super().__init__()
        self.scale, self.prototypes = (
            nn.Parameter(torch.tensor(1.5)),
            nn.Parameter(torch.eye(3) + torch.rand(3, 3)),
        )

    def forward(self, outputs, targets):
        return nn.functional.cross_entropy(
            self.scale * outputs.float() @ self.prototypes, targets, reduction="none"
        )


def absolute_error(predicted, wanted, scale=1.0):
    return scale * (predicted.squeeze(1) - wanted).abs().mean()


def confidence(outputs, targets):
    return outputs.softmax(1).amax(1)


def signalling_metric(outputs, targets):
    """Sends its process the signal SIGNAL_IN_EVALUATION once, when it has been called a few times."""
    global calls
    calls += 1
    if calls == 3 and "SIGNAL_IN_EVALUATION" in os.environ:
        os.kill(os.getpid(), getattr(signal, os.environ["SIGNAL_IN_EVALUATION"]))
    return confidence(outputs, targets)


calls = 0


def troubled_loss(outputs, targets):
    """Cross-entropy that, at the training pass named by TROUBLE="kind rank pass", has an accident."""
    global calls
    loss = nn.functional.cross_entropy(outputs, targets)
    kind, rank, at = os.environ.get("TROUBLE", "none 0 0").split()
    if not outputs.requires_grad or int(rank) != RANK:
        return loss
    calls += 1
    if calls != int(at):
        return loss
    if kind == "nan":
        return loss * float("nan")
    if kind == "infinite":  # The gradients of this loss are finite.
        return loss + float("inf")
    if kind == "overflow":  # A finite loss with gradients that are not.
        outputs.register_hook(lambda grad: grad * float("inf"))
    elif kind == "raise":
        raise RuntimeError("the user's code broke")
    elif kind == "full":
        (Path(os.environ["FULL_FILE"])).symlink_to("/dev/full")
    elif kind == "launcher":
        os.kill(os.getppid(), signal.SIGTERM)
    else:
        os.kill(os.getpid(), getattr(signal, kind))
    return loss


class Quirky(nn.Module):
    """Does one thing in Python that a CUDA graph cannot repeat."""

    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.net, self.calls, self.history = quirk, net(), 0, []
        self.unused = nn.Parameter(torch.ones(1)) if quirk == "unused" else None
        self.register_buffer("level", torch.ones(()))

    def forward(self, inputs):
        self.history.append(None)
        if self.quirk == "item":
            inputs = inputs / inputs.abs().max().item()
        elif self.quirk == "numpy":
            inputs = inputs * np.random.rand()
        elif self.quirk == "python":
            inputs = inputs * random.random()
        elif self.quirk == "counter":
            self.calls += 1
        elif self.quirk == "buffer":
            self.level = 0.9 * self.level
        elif self.quirk == "hidden":
            inputs = inputs * (-1) ** len(self.history)
        return self.net(inputs)


def residual_net(width=16):
    """Blocks of several layers, with batch norm and dropout inside, a buffer that is not saved and a tied one."""

    def block():
        layers = [nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2)]
        return nn.Sequential(*layers, Shifted(shift))

    shift = torch.randn(width)
    model = nn.Sequential(nn.Linear(6, width), block(), block(), nn.Linear(width, 3))
    nn.init.orthogonal_(model[0].weight)  # On the meta device, this does nothing.
    return model


class Shifted(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.register_buffer("shift", shift, persistent=False)

    def forward(self, inputs):
        return inputs + self.shift


class Projected(nn.Module):
    """Has a random tensor that is neither a parameter nor a buffer."""

    def __init__(self):
        super().__init__()
        self.net, self.projection = net(), torch.randn(6, 6)

    def forward(self, inputs):
        return self.net(inputs @ self.projection)


compiled_passes = torch.zeros((), dtype=torch.int64)


def loss_that_notes_compiling(outputs, targets):
    if torch.compiler.is_compiling():
        compiled_passes.add_(1)
    return nn.functional.cross_entropy(outputs, targets)


def uneven_sequences():
    """Sequences of 100 tokens, of which none, one or all count."""
    tokens = torch.randint(11, (6, 100), generator=torch.Generator().manual_seed(0))
    targets = tokens.roll(1, 1)
    for row, counted in zip(targets, (0, 1, 100, 0, 7, 0), strict=True):
        row[counted:] = -100
    return TensorDataset(tokens, targets), TensorDataset(tokens, targets)


def labels_equal_to_inputs():
    tokens = uneven_sequences()[0].tensors[0][:, :8]
    return (TensorDataset(tokens, tokens),) * 2


def bigrams():
    model = nn.Embedding(11, 11)
    nn.init.normal_(model.weight, generator=torch.Generator().manual_seed(0))
    return model


def mean_over_tokens(outputs, targets):
    return nn.functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())


def noting_loss(outputs, targets):
    """Cross-entropy that writes each training pass's targets to a file of this rank's in the folder NOTES."""
    if outputs.requires_grad:
        with Path(os.environ["NOTES"], f"{RANK}.jsonl").open("a") as file:
            print(targets.tolist(), file=file)
    return troubled_loss(outputs.flatten(0, 1), targets.flatten())


class TwoModes(torch.optim.SGD):
    """As a schedule-free optimizer does, it has other weights for evaluation: here, their negatives."""

    sign = 1

    def _turn_to(self, sign):
        for param in (param for group in self.param_groups for param in group["params"]):
            param.data *= sign * self.sign
        self.sign = sign

    def train(self):
        self._turn_to(1)

    def eval(self):
        self._turn_to(-1)


class DecayingLAMB(ls.LAMB):
    def __init__(self, params, lr, **options):
        super().__init__(params, lr, weight_decay=0.01, **options)


class CountingLAMB(ls.LAMB):
    """It has its own step, and takes neither a clip nor any option for loss scaling."""

    def __init__(self, params, lr, backend="auto"):
        super().__init__(params, lr, weight_decay=0.01, backend=backend)
        self.calls = 0

    def step(self, closure=None):
        self.calls += 1
        return super().step(closure)


class RowScaled(torch.optim.SGD):
    """Its state has a number for each row, as Adafactor's has."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                squares = param.grad.square().mean(-1, keepdim=True)
                average = (self.state[param].get("rows", torch.ones_like(squares)) + squares) / 2
                self.state[param]["rows"] = average
                param.sub_(group["lr"] * param.grad / average.sqrt())


class RenamedMuon(ls.Muon):
    pass


rows = []


def track(row):
    rows.append(row)


def convolutions():
    images = nn.Unflatten(1, (24, 3, 3))
    return nn.Sequential(nn.Linear(6, 216), images, nn.Conv2d(24, 23, 3), nn.Flatten(), nn.Linear(23, 3))


def altered_resnet():
    """A model of transformers that its configuration no longer describes."""
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(depths=[1], hidden_sizes=[8], embedding_size=8))
    model.classifier[1] = nn.Linear(8, 3)
    return model
