"""Models whose passes leave parameters out, and losses that couple examples, for recipes on several ranks."""

import random
import time

import torch
from torch import nn
from torch.nn import functional as F

from tests.train import own


class Block(nn.Module):
    """With `experts`, an example takes the one that its `choice` names, and an expert with none is not called."""

    def __init__(self, width, experts=0):
        super().__init__()
        self.layer, self.dropout = nn.Linear(width, width), nn.Dropout(0.1)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(experts))

    def forward(self, hidden, choice):
        hidden = hidden + self.dropout(self.layer(hidden).tanh())
        for number, expert in enumerate(self.experts):
            if (chosen := choice == number).any():
                hidden = hidden + chosen[:, None] * expert(hidden).tanh()
        return hidden


class Net(nn.Module):
    """`unused` is "never", "always" for a layer and a scalar, or "at times" for experts. `skips` drops blocks."""

    def __init__(self, unused="never", dtype="float32", skips=None, width=72, declares=False):
        super().__init__()
        self.first = nn.Linear(6, width)
        self.blocks = nn.ModuleList(Block(width, experts=3 * (unused == "at times")) for _ in range(2))
        if unused == "always":
            self.spare, self.spare_scale = nn.Linear(width, width), nn.Parameter(torch.tensor(1.0))
        self.last, self.scale = nn.Linear(width, 3), nn.Parameter(torch.tensor(1.0))
        self.skips, self.layerdrop = skips, 0.5 * declares
        self.to(getattr(torch, dtype))

    def forward(self, inputs):
        # The experts are rare, so that a rank, and sometimes a whole batch, leaves one out.
        choice = torch.where(inputs[:, 3] > 0.7, inputs[:, 3:].argmax(1), -1)
        hidden = self.first(inputs.to(self.first.weight.dtype))
        for block in self.blocks:
            draw = {"torch": lambda: torch.rand(()), "python": random.random, None: lambda: 1}[self.skips]
            if not self.training or draw() > 0.5:
                hidden = block(hidden, choice)
        return self.last(self.scale * hidden).float()


class OnTokens(Net):
    """Each position's input is the sum of the frozen embeddings of its document so far."""

    def __init__(self, **options):
        super().__init__(**options)
        self.table = nn.Embedding(2**17, 6, dtype=self.first.weight.dtype).requires_grad_(False)

    def forward(self, input_ids, position_ids=None):
        places = torch.arange(input_ids.shape[1])
        starts = places - (places if position_ids is None else position_ids)
        is_seen = (starts[..., :, None] <= places) & (places <= places[:, None])
        summed = is_seen.float() @ self.table(input_ids).float()
        return super().forward(summed.flatten(0, 1)).unflatten(0, input_ids.shape)


def unequal_tokens():
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, (2 + number % 5,), generator=generator) for number in range(70)]
    examples = [(row[:-1], row[1:]) for row in rows]
    return examples[:49], {"some": examples[49:52], "others": examples[52:]}


class Contrastive(own.Tempered):
    """Draws the examples of a class together, at a learnt temperature."""

    def forward(self, outputs, targets):
        embedded = F.normalize(outputs.float() @ self.prototypes, dim=1)
        scores = (self.scale * embedded @ embedded.T).float().log_softmax(1)
        return -(scores * (targets[:, None] == targets)).mean()


class Uncalled(nn.Module):
    """One of its blocks is never called."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)])

    def forward(self, inputs):
        return self.blocks[2](self.blocks[0](inputs).tanh())


class WithoutAutocast(nn.Module):
    """Multiplies by a matrix in float32, as a router may."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, inputs):
        hidden = self.first(inputs).float()
        with torch.autocast("cpu", enabled=False):
            return self.last(hidden)


class Bilinear(nn.Module):
    """Compares the examples of a batch through a matrix, which alone is trained."""

    def __init__(self):
        super().__init__()
        self.tower, self.matrix = nn.Linear(6, 4).requires_grad_(False), nn.Parameter(torch.randn(4, 4))

    def forward(self, inputs):
        embedded = self.tower(inputs)
        return embedded @ self.matrix @ embedded.T


def matches_itself(scores, targets):
    return F.cross_entropy(scores, torch.arange(len(scores)))


class Drifting(torch.optim.SGD):
    """On rank 3, it moves the weights a little further."""

    def step(self):
        super().step()
        for param in (param for group in self.param_groups for param in group["params"]):
            param.detach().to_local().add_(1e-3 * (own.RANK == 3))


def identical_points(count):
    inputs, targets = own.points()[0].tensors
    return (torch.utils.data.TensorDataset(inputs[:1].repeat(count, 1), targets[:1].repeat(count)),) * 2


def examples_for(architecture):
    """A few examples for one of the architectures in `tests.models`."""
    from tests.models import MODELS
    from tests.train.whole_batch import examples_of

    torch.manual_seed(0)
    inputs, labels = MODELS[architecture].batch(12)
    return (examples_of(inputs, torch.zeros(12) if labels is None else labels, 12),) * 2


def model_of(architecture):
    from tests.models import MODELS

    return MODELS[architecture].build()


def tokens(vocab_size=300, length=11, count=12):
    drawn = torch.randint(vocab_size, (count, length + 1), generator=torch.Generator().manual_seed(0))
    return (torch.utils.data.TensorDataset(drawn[:, :-1], drawn[:, 1:]),) * 2


def loss_on_logits(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


NAP_SECONDS = 0.05


class _SleepyExamples(own.Noisy):
    def __getitem__(self, index):
        time.sleep(NAP_SECONDS / 2)
        return self.examples[index]


def sleepy_points():
    train_set, test_set = own.points(train=8)
    return _SleepyExamples(train_set), test_set


class SleepyNet(Net):
    def forward(self, inputs):
        time.sleep(NAP_SECONDS)
        return super().forward(inputs)


class SleepySGD(torch.optim.SGD):
    def step(self):
        time.sleep(NAP_SECONDS)
        super().step()


def captions():
    from tests.models import MODELS
    from tests.train.whole_batch import examples_of

    return (examples_of(MODELS["clip"].batch(13)[0], torch.zeros(13), 13),) * 2


def clip():
    from tests.models import MODELS

    return MODELS["clip"].build()
