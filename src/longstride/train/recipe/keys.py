"""Every key of a recipe, with its type, range, default and meaning. docs/recipes.md says more about each."""

import re
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from longstride._messages import unknown
from longstride.train.recipe.durations import NEEDS_SEQUENCE_LENGTH, count_tokens
from longstride.train.recipe.timeline import Timeline
from longstride.train.recipe.values import (
    AutoOrBool,
    Count,
    CountOrNode,
    ExamplesOrShare,
    Folded,
    Integer,
    Interval,
    Names,
    Precision,
    Real,
    ReduceDtype,
    SizeOrStages,
    UpdatesOrTokens,
    fold,
    plain_value,
    requirement,
)
from longstride.train.support.errors import TrainingError


class Mark(Enum):
    """Says where two recipes may differ in a key. `has_mark` looks a key's marks up."""

    MAY_CHANGE = auto()
    """It may change on a resume: it says how a run is carried out, watched or cut short, and not which run it is."""
    CHANGES_SCORES = auto()
    """After it changes, the run would give other scores than a checkpoint holds."""
    SAME_RESULT = auto()
    """It does not change what a finished run found, so a sweep keeps the run."""
    PER_RANK = auto()
    """The ranks of one run may have different values, as their machines may differ."""


MAY_CHANGE, CHANGES_SCORES, SAME_RESULT, PER_RANK = Mark

# These keys are often put at the top of a recipe by mistake.
_TABLE_OF = {"lr": "optimizer", "weight_decay": "optimizer", "warmup": "schedule", "validation": "data"}


class Table(BaseModel):
    """A table whose `name` picks something to build, and whose other keys are its arguments."""

    model_config = ConfigDict(extra="allow", frozen=True, str_strip_whitespace=True)

    option_marks: ClassVar[dict[str, set[Mark]]] = {}
    """The marks of options, which are declared by the function that gets them."""

    text_options: ClassVar[tuple[str, ...]] = ()
    """The options that hold a user's own names, such as "2024" or "none". They are kept as they were written."""

    name: str

    @property
    def options(self) -> dict[str, Any]:
        """The keys that go to the function that `name` picks."""
        return dict(self.model_extra or {})

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, table: Any) -> Any:
        if isinstance(table, str):
            table = {"name": table}
        if not isinstance(table, dict):
            return table
        # A user's own function gets its arguments exactly as they were written.
        verbatim = ":" in str(table.get("name"))
        normalised = {}
        for key, value in table.items():
            if key in cls.model_fields:
                may_be_unset = cls.model_fields[key].default is None
                normalised[key] = None if may_be_unset and fold(value) == "none" else value
            else:
                normalised[key] = value if verbatim or key in cls.text_options else plain_value(value)
        name = normalised.get("name")
        if isinstance(name, str) and not verbatim and "." not in name:
            normalised["name"] = fold(name)
        return normalised


class DataTable(Table):
    option_marks: ClassVar = {
        "mirror": {MAY_CHANGE, SAME_RESULT},
        "cache": {MAY_CHANGE, SAME_RESULT},
        "encoding": {MAY_CHANGE, SAME_RESULT},  # A sweep compares the tokens themselves.
        "eval_tokens": {MAY_CHANGE, CHANGES_SCORES},
    }
    text_options: ClassVar = ("column", "sources")

    path: Annotated[str | None, MAY_CHANGE, SAME_RESULT, PER_RANK] = None
    """The folder of the data set."""
    validation: ExamplesOrShare | None = None
    """How many training examples, or what share of them, to hold out and evaluate in place of the test set."""
    refill_held_out: bool = False
    """Whether to repeat other training examples in place of the held-out examples, so that an epoch keeps its size."""

    @model_validator(mode="before")
    @classmethod
    def _leave_out_auto(cls, table: Any) -> Any:
        """Writing the default of a text data set gives the same recipe as leaving the key out."""
        if not isinstance(table, dict) or ":" in str(table.get("name")):
            return table
        defaults: dict[str, tuple[Any, ...]] = dict.fromkeys(
            ("objective", "tokenizer"), ("auto", "none", None)
        )
        defaults |= {"sources": ("none", None), "mask_documents": ("false", False)}
        return {key: value for key, value in table.items() if fold(value) not in defaults.get(key, ())}


class OptimizerTable(Table):
    option_marks: ClassVar = {key: {MAY_CHANGE} for key in ("backend", "state_dtype", "cuda_graph")}

    lr: Annotated[Real, Field(ge=0)] | None = None
    """The base learning rate, which the schedule starts from."""
    no_decay: Names = ["bias", "norm"]
    """The kinds or patterns of parameters that get no weight decay."""
    no_adapt: Names = ["bias", "norm"]
    """The kinds or patterns of parameters that get no trust ratio."""
    layer_decay: Annotated[Real, Field(gt=0, le=1)] | None = None
    """Each block's learning rate, as a multiple of the next block's learning rate."""
    lr_scales: dict[str, Annotated[Real, Field(ge=0)]] = {}
    """A multiple of the learning rate for each kind or pattern of parameters."""


class Recipe(BaseModel):
    """A run, as a recipe file describes it."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    description: Annotated[str, MAY_CHANGE, SAME_RESULT] = ""
    """A line about the recipe."""

    epochs: Annotated[Real, Field(gt=0, le=1e9)] | None = None
    """The run's duration in epochs. A recipe has either this key or `steps`."""
    steps: UpdatesOrTokens | None = None
    """The run's duration in updates or tokens."""
    max_steps: Annotated[UpdatesOrTokens | None, MAY_CHANGE] = None
    """Stop early here, without changing the schedule."""
    target_accuracy: Annotated[Annotated[Real, Field(gt=0, le=1)] | None, MAY_CHANGE] = None
    """Stop at the first evaluation that reaches this accuracy."""

    batch_size: SizeOrStages
    """The examples in an update, over all ranks and micro-batches; or stages, as `[start, size]` pairs."""
    micro_batch_size: Annotated[Count | None, MAY_CHANGE] = None
    """The most examples in one forward pass. By default, a rank's whole share of the batch."""
    last_batch: Annotated[Literal["keep", "drop"], Folded] = "keep"
    """What to do with an epoch's short last batch."""
    reference_batch_size: Count | None = None
    """The batch size that `optimizer.lr` is for."""
    lr_scaling: Annotated[Literal["linear", "sqrt"], Folded] | None = None
    """How the learning rate grows from `reference_batch_size` to `batch_size`."""

    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 0
    """Fixes the initial weights, the order of the data, augmentation and dropout."""
    init_weights: Annotated[str | None, MAY_CHANGE, PER_RANK] = None
    """A file of weights to start from."""
    weight_average: Annotated[Real, Field(gt=0, lt=1)] | None = None
    """The decay of a moving average of the weights, which is then what is evaluated."""
    mixup: Annotated[Real, Field(ge=0)] | None = None
    """The alpha of mixup, which blends each example with a partner."""
    cutmix: Annotated[Real, Field(ge=0)] | None = None
    """The alpha of CutMix, which pastes in a box of the partner's image."""
    average_over: Annotated[Literal["auto", "examples", "tokens"], Folded] = "auto"
    """What the loss and the metrics are means over. "auto" takes tokens where the targets are sequences."""
    coupled_loss: Annotated[AutoOrBool, MAY_CHANGE, CHANGES_SCORES] = "auto"
    """Whether the loss is computed on the outputs of the whole global batch, or within each micro-batch."""
    max_skipped_updates: Annotated[Integer, Field(ge=0, lt=2**53), MAY_CHANGE] = 0
    """How many updates in a row may be skipped because their gradient or loss is not finite."""

    device: Annotated[Literal["auto", "cpu", "cuda", "xla"], Folded, MAY_CHANGE] = "auto"
    """Where to train. "auto" takes a GPU if there is one."""
    precision: Annotated[Precision, MAY_CHANGE, CHANGES_SCORES] = "auto"
    """The dtype of autocast. "auto" is 16 bits on a GPU, and float32 elsewhere."""
    channels_last: Annotated[bool | None, MAY_CHANGE] = None
    """The memory format of images and convolutions. `uses_channels_last` has the default."""
    cuda_graphs: Annotated[AutoOrBool, MAY_CHANGE, SAME_RESULT] = "auto"
    """Whether to capture updates in CUDA graphs and replay them."""
    compile: Annotated[bool, MAY_CHANGE] = False
    """Whether `torch.compile` compiles the model and its loss."""
    activation_checkpointing: Annotated[bool, MAY_CHANGE, SAME_RESULT] = False
    """Whether to save memory by computing each block's activations again in the backward pass."""
    strategy: Annotated[Literal["ddp", "zero2", "fsdp"], Folded, MAY_CHANGE] = "ddp"
    """How the model is spread over the ranks."""
    shard_size: Annotated[CountOrNode | None, MAY_CHANGE] = None
    """Shard within groups of so many ranks, or within each "node", and replicate between the groups."""
    reduce_dtype: Annotated[ReduceDtype, MAY_CHANGE] = "float32"
    """The dtype that float32 gradients travel in."""
    sync_batch_norm: Annotated[bool, MAY_CHANGE] = False
    """Whether batch norm takes its statistics over all ranks."""
    find_unused_parameters: Annotated[bool, MAY_CHANGE] = False
    """Says that a forward pass may skip whole blocks."""
    workers: Annotated[Integer, Field(ge=0, le=1024), MAY_CHANGE, SAME_RESULT, PER_RANK] = 0
    """The processes that load data, on each node."""
    timeout_seconds: Annotated[Real, Field(ge=1, le=1e7), MAY_CHANGE, SAME_RESULT] = 1800
    """How long a rank waits for the others."""

    log: Annotated[str | None, MAY_CHANGE, SAME_RESULT] = None
    """A `module:function` that rank 0 calls with each row of metrics.jsonl."""
    log_every: Annotated[Interval, MAY_CHANGE] = 10
    """The duration between logged updates. The first and last updates are always logged."""
    eval_every: Annotated[Interval | None, MAY_CHANGE] = "1 epochs"
    """The duration between evaluations. There is always an evaluation at the end."""
    eval_train: Annotated[bool, MAY_CHANGE, CHANGES_SCORES] = False
    """Whether to evaluate the training set too."""
    checkpoint_every: Annotated[Interval | None, MAY_CHANGE] = "1 epochs"
    """The duration between checkpoints."""
    keep_checkpoints: Annotated[Count, MAY_CHANGE, SAME_RESULT] = 3
    """How many of the latest checkpoints to keep, besides the best."""
    sharded_checkpoints: Annotated[AutoOrBool, MAY_CHANGE, SAME_RESULT] = "auto"
    """Whether each rank writes its own shards. "auto" does if every rank sees the run's folder."""
    best_metric: str | None = None
    """The metric that picks best.pt. By default the accuracy, or the loss for next tokens or without classes."""
    best_mode: Annotated[Literal["max", "min"], Folded] | None = None
    """Which way `best_metric` improves. `maximises` has the default."""
    mlperf_log: Annotated[Annotated[Literal["bert", "resnet"], Folded] | None, MAY_CHANGE] = None
    """Write mlperf.log, with the keys of this benchmark."""
    noise_scale: Annotated[bool, MAY_CHANGE] = False
    """Whether to log the gradient noise scale."""

    data: DataTable
    """The data set and its options."""
    model: Table
    """The model and its options."""
    reference_model: dict[str, Any] = {}
    """The model's options that differ in the narrower model on which the optimizer's settings were tuned."""
    loss: Table = Table(name="cross-entropy")
    """The loss and its options."""
    metrics: dict[str, str] = {}
    """More metrics: a name of the user's choice for each built-in metric or `module:function`."""
    optimizer: OptimizerTable
    """The optimizer and its constructor's arguments."""
    schedule: Table = Table(name="constant")
    """The learning rate's shape or preset, with its arguments, and any schedules of momentum and weight decay."""

    @property
    def batch_sizes(self) -> list[int]:
        """The size of each stage's batch, in order."""
        if isinstance(self.batch_size, int):
            return [self.batch_size]
        return [size for _, size in self.batch_size]

    @property
    def reference_table(self) -> Table | None:
        """The `model` table of the reference model."""
        return (
            Table.model_validate(self.model.model_dump() | self.reference_model)
            if self.reference_model
            else None
        )

    @property
    def uses_channels_last(self) -> bool:
        # A user's model may call view() on what it takes to be contiguous.
        by_default = ":" not in self.model.name and self.device != "xla"
        return by_default if self.channels_last is None else self.channels_last

    def maximises(self, metric: str) -> bool:
        return self.best_mode == "max" if self.best_mode else not metric.endswith(("loss", "perplexity"))

    def timeline(self, count_examples: Callable[[], int]) -> Timeline:
        drop_last, length = self.last_batch == "drop", _sequence_length(self.data)
        timeline = Timeline(count_examples, self.batch_sizes[0], drop_last, self.epochs, self.steps, length)
        for start, size in self.batch_size[1:] if isinstance(self.batch_size, list) else ():
            timeline = timeline.with_stage(start, size)
        return timeline

    def last_step(self, timeline: Timeline) -> int:
        """Where the run stops: at the end of its timeline, or earlier at `max_steps`."""
        total, limit = timeline.total, self.max_steps
        return total if limit is None else min(total, max(1, timeline.updates(limit)))

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        for key in recipe:
            if key not in cls.model_fields:
                hint = f" {key} belongs in a table: {_TABLE_OF[key]}.{key}." if key in _TABLE_OF else ""
                raise ValueError(unknown("recipe key", key, cls.model_fields) + hint)
        # TOML has no null.
        recipe = {
            key: None if key != "description" and fold(value) == "none" else value
            for key, value in recipe.items()
        }
        for key in ("loss", "schedule"):
            if isinstance(recipe.get(key), dict):
                recipe[key] = {"name": cls.model_fields[key].default.name} | recipe[key]
        return _with_sizes_in_examples(recipe)

    @model_validator(mode="after")
    def _check_keys_together(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("Give the duration of the run as either epochs or steps, and not both.")
        if (self.reference_batch_size is None) != (self.lr_scaling is None):
            raise ValueError(
                'reference_batch_size and lr_scaling ("linear" or "sqrt") go together: give both or neither.'
            )
        for key in ("steps", "max_steps", "log_every", "eval_every", "checkpoint_every"):
            if count_tokens(getattr(self, key)) is not None and _sequence_length(self.data) is None:
                raise ValueError(f"{key} {NEEDS_SEQUENCE_LENGTH}.")
        if self.log is not None and ":" not in self.log:
            raise ValueError(f"log names a function of your own, as module:function, and not {self.log!r}.")
        if self.shard_size is not None and self.strategy == "ddp":
            raise ValueError('shard_size needs a strategy that shards. Set strategy = "zero2" or "fsdp".')
        if self.compile and self.device == "xla":
            raise ValueError('device = "xla" compiles the model by itself. Leave out compile = true.')
        if not isinstance(self.reference_model.get("name", ""), str):
            raise ValueError("reference_model.name must be the name of a model.")
        if self.mlperf_log is not None and len(self.batch_sizes) > 1:
            raise ValueError("An MLPerf log states one batch size, so mlperf_log needs a fixed batch_size.")
        return self


def validate(table: Mapping[str, Any], origin: str) -> Recipe:
    """Check a recipe's keys. An error names `origin`, and every key that is wrong."""
    try:
        return Recipe.model_validate(dict(table))
    except ValidationError as error:
        raise TrainingError(f"{origin}: {' '.join(map(_explain, error.errors()))}") from None
    except RecursionError:
        raise TrainingError(f"{origin}: Its tables are nested too deeply.") from None


def keys_with(mark: Mark, table: type[BaseModel] = Recipe) -> set[str]:
    """Return the keys that have this mark, dotted as in `data.path`."""
    keys = {key for key, marks in getattr(table, "option_marks", {}).items() if mark in marks}
    for key, field in table.model_fields.items():
        if mark in field.metadata:
            keys.add(key)
        if field.annotation in (DataTable, OptimizerTable):
            keys |= {f"{key}.{inner}" for inner in keys_with(mark, field.annotation)}
    return keys


def has_mark(key: str, mark: Mark) -> bool:
    """Whether a dotted key has this mark. A source's key, such as `data.sources.web.path`, is like `data.path`."""
    return re.sub(r"(?s)^data\.sources\..*\.", "data.", key) in keys_with(mark)


def _sequence_length(data: Any) -> int | None:
    table = data.options if isinstance(data, Table) else data if isinstance(data, dict) else {}
    length = plain_value(table.get("sequence_length"))
    return length if type(length) is int and length > 0 else None


def _with_sizes_in_examples(recipe: dict[str, Any]) -> dict[str, Any]:
    """A size in tokens becomes the nearest whole number of sequences."""

    def converted(key: str, size: Any) -> Any:
        if isinstance(size, list):
            is_stage = [isinstance(each, list) and len(each) == 2 for each in size]
            return [[start, converted(key, each)] for start, each in size] if all(is_stage) else size
        if (tokens := count_tokens(size)) is None:
            return size
        if (length := _sequence_length(recipe.get("data"))) is None:
            raise ValueError(f"{key} {NEEDS_SEQUENCE_LENGTH}.")
        if tokens < length:
            raise ValueError(f"{key} is {size!r}, which is less than one sequence of {length:,}.")
        return round(tokens / length)

    keys = recipe.keys() & {"batch_size", "micro_batch_size", "reference_batch_size"}
    changes = {key: converted(key, recipe[key]) for key in keys}
    if isinstance(data := recipe.get("data"), dict) and "validation" in data:
        changes["data"] = data | {"validation": converted("data.validation", data["validation"])}
    return recipe | changes


def _explain(problem: Mapping[str, Any]) -> str:
    key, kind, given = ".".join(map(str, problem["loc"])), problem["type"], problem["input"]
    if not key:
        return requirement(problem)
    if kind == "missing":
        return f"The key {key} is missing."
    if kind == "string_unicode":
        return f"{key} is {given!a}, which is not UTF-8 as a recipe is. Rename it, or make a link to it."
    if kind == "literal_error":
        return unknown(key, given, re.findall(r"'(\w+)'", problem["msg"]))
    wanted = "must be a table" if kind in ("model_type", "dict_type") else requirement(problem)
    return f"{key} is {repr(given)[:80]}, but {wanted}."
