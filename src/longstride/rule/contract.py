"""A rule: an optimizer's function with its options and state. Tracing it with a group's options gives a formula."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from inspect import signature
from operator import itemgetter
from traceback import extract_tb
from typing import Any, NamedTuple

from longstride._messages import unknown
from longstride.rule.maths import at_least, at_most, where
from longstride.rule.matrices import MatrixStage
from longstride.rule.options import STATE_DTYPE, Option, state_dtype
from longstride.rule.trace import BARRIERS, Program, Symbol, load, record, spread
from longstride.rule.traced import Traced, TracedState, symbol_of

Options = Mapping[str, Any]
Group = dict[str, Any]

MULTIPLIER = Symbol("multiplier", (), 0)
"""The first coefficient of every formula, which has `grad_multiplier` and the sign of `maximize`."""

BUILT_IN: dict[str, "Rule"] = {}
"""Our own rules, by their names in lower case."""


class Formula(NamedTuple):
    """What a rule computes under one group's options. Groups with the same `program` share their kernels.

    Attributes:
        program: It stores "weight", the state that changes, and after an underscore each of the `STATS`.
        coefficients: The options, and the numbers that Python has made from them.
        state: The names and initial values of the state that it uses. A value may be "weight".
    """

    program: Program
    coefficients: tuple[float, ...]
    state: dict[str, Any]
    matrices: MatrixStage | None

    @property
    def needs_whole_tensors(self) -> bool:
        return bool(self.program.find(*BARRIERS, "numel"))


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """`ls.optimizer` describes the function, `state`, `squares`, `exact` and `scalars`.

    Our own functions may also ask for `dialect`, `state_dtype`, any shared option, and `unclamped_grad`.

    Attributes:
        name: What messages and saved states call the optimizer.
        options: All that a group may set, apart from its learning rate.
        optional: Options that a group holds only where they are set. A distributed checkpoint cannot be loaded
            into groups that have more keys than the saved groups had.
        dialects: For each dialect, the options in which it differs from the defaults. A user's rule has only None.
        check_group: `(group, defaults)` raises if a new group cannot follow this rule.
    """

    name: str
    function: Callable[..., Any]
    options: Mapping[str, Option]
    state: Mapping[str, Any] = field(default_factory=dict)
    squares: tuple[str, ...] = ()
    exact: tuple[str, ...] = ()
    scalars: tuple[str, ...] = ()
    optional: Mapping[str, Option] = field(default_factory=dict)
    dialects: Mapping[Any, Options] = field(default_factory=lambda: {None: {}})
    check_group: Callable[[Group, Group], None] = lambda group, defaults: None

    @property
    def label(self) -> str:
        """A name that tells a user's rule from ours."""
        return f"user.{self.name}" if None in self.dialects else f"ls.{self.name}"

    @cached_property
    def values_of(self) -> Callable[[Options], Any]:
        """From a group to a tuple of its options, unchecked."""
        required, optional = itemgetter(*self.options), tuple(self.optional)
        return (lambda group: (*required(group), *map(group.get, optional))) if optional else required

    @cached_property
    def arguments(self) -> list[str]:
        return list(signature(self.function).parameters)[3:]

    def defaults(self, dialect: str | None = None) -> dict[str, Any]:
        """Every option's value in a dialect. A rule that lacks the dialect takes its first."""
        differences = self.dialects.get(dialect, next(iter(self.dialects.values())))
        return {name: differences.get(name, option.default) for name, option in self.options.items()}

    def checked(self, group: Options) -> dict[str, Any]:
        """The group's options, state dtype and dialect as plain Python values. Raises if any is not valid."""
        if missing := self.options.keys() - group.keys():
            raise ValueError(f"The option {min(missing)!r} has been removed from a parameter group.")
        plain = {name: option.checked(name, group[name]) for name, option in self.options.items()}
        for name, option in self.optional.items():
            plain[name] = option.checked(name, group.get(name, option.default))
        plain[STATE_DTYPE] = state_dtype(STATE_DTYPE, group.get(STATE_DTYPE, "float32"))
        return plain | {"dialect": group.get("dialect")}

    def formula(self, checked: Options) -> Formula:
        """Raises if the options do not go together, or if the function cannot be fused."""
        return _remembered(self, tuple(checked.items()))

    def of(self, group: Options) -> "Rule":
        """The rule of a group in this rule's optimizer. It is this rule unless the group names another."""
        if (given := group.get("rule")) is None:
            return self
        is_name = isinstance(given, str)
        found = BUILT_IN.get(given.removeprefix("ls.").lower()) if is_name else getattr(given, "_rule", given)
        if not isinstance(found, Rule):
            raise ValueError(
                f"{unknown('rule', given, BUILT_IN)} Or give a class that ls.optimizer has made. Without the key "
                f"'rule', a group takes {self.name}'s steps."
            )
        return found


def trace(rule: Rule, options: Options) -> Formula:
    """Call the rule's function on symbols."""
    weight, step = load("weight"), Symbol("step")
    grad = unclamped = (MULTIPLIER * Symbol("factor")) * load("grad")
    if options["clip_grad_value"] is not None:
        limit = symbol_of(options["clip_grad_value"])
        grad = at_most(at_least(grad, -limit), limit)
    stored = {name: Symbol("scalar", (), name) if name in rule.scalars else load(name) for name in rule.state}
    # The weights may be loaded or broadcast after distributed checkpointing has had the state made.
    copies = {name: where(step == 1, weight, stored[name]) for name in stored if rule.state[name] == "weight"}
    state = TracedState(stored | copies)
    given = {"lr": Traced(Symbol("rate"), is_number=True), "step": Traced(step, is_number=True)}
    given["unclamped_grad"] = Traced(unclamped)
    arguments = {name: given[name] if name in given else options[name] for name in rule.arguments}
    try:
        result = rule.function(Traced(weight), Traced(grad), state, **arguments)
    except (TypeError, AttributeError) as error:
        frames = extract_tb(error.__traceback__)
        line = [each for each in frames if each.filename == frames[min(1, len(frames) - 1)].filename][-1]
        place = f'File "{line.filename}", line {line.lineno}: {line.line}'
        raise TypeError(f"{rule.name} cannot be fused. {error}\n  {place}") from error
    if not isinstance(result, Traced):
        raise TypeError(f"{rule.name} must return the new weight, not {result!r}.")

    stores = {"weight": spread(symbol_of(result))}
    for name, value in vars(state).items():
        if name not in stored:
            stores[f"_{name}"] = symbol_of(value)
        elif (symbol := symbol_of(value)) is not stored[name]:
            stores[name] = symbol if name in rule.scalars else spread(symbol)
    numbers = [-options["grad_multiplier"] if options["maximize"] else options["grad_multiplier"]]
    stages: list[MatrixStage] = []
    program = _interned(record(rule.name, stores, given={"coefficient": numbers, "matrices": stages}))
    used = {
        name: options.get(initial, initial) for name, initial in rule.state.items() if name in vars(state)
    }
    return Formula(program, tuple(numbers), used, stages[0] if stages else None)


# Programs that are the same object compare at once.
_interned: Callable[[Program], Program] = cache(lambda program: program)
_remembered = lru_cache(1024)(lambda rule, items: trace(rule, dict(items)))
