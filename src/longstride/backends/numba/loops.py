"""Translates a pass into a vector loop, in LLVM's intermediate language.

The vectors are spelt out, not left to the auto-vectoriser, and no fast-math flag is set. So the order of every
operation is fixed here, whatever the alignment, the processor or the version of LLVM.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core.cgutils import alloca_once_value, for_range_slice

from longstride.backends.control import FACTOR, LEARNING_RATES
from longstride.backends.protocol import COLUMNS, COUNTER, GROUP, NUMEL, ROW_LENGTH, SEED_OFFSET
from longstride.rule import quantisation
from longstride.rule.passes import SCRATCH, KernelSpec
from longstride.rule.trace import (
    COMPARISONS,
    LIBRARY,
    LIBRARY_OF_TWO,
    REDUCTIONS,
    ROUNDINGS,
    Instruction,
    Program,
)

BLOCK = 4096
"""A block is summed in the elements' precision. The blocks' sums are added in float64, in order."""

_LANES = 16

_I1, _I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
_HALF, _FLOAT, _DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_FLOATS = {torch.float16: _HALF, torch.float32: _FLOAT, torch.float64: _DOUBLE}
# bfloat16 is loaded and stored as its bits.
_STORED = _FLOATS | {torch.bfloat16: _I16, torch.int16: _I16, torch.int8: _I8, torch.uint8: _I8}
_FLOAT_OPS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
_BIT_OPS = {"&": "and_", "|": "or_", "^": "xor", "<<": "shl", ">>": "ashr"}
_INT_OPS = {"+": "add", "-": "sub", "*": "mul"} | _BIT_OPS


class Tuning(NamedTuple):
    """How a loop asks for memory. This changes its speed, and never its results.

    Attributes:
        prefetch_bytes: How far ahead each tensor is prefetched; 0 for not at all.
        most_streams: A pass that uses at most half as many tensors goes through their two halves side by side.
    """

    prefetch_bytes: int
    most_streams: int


def tuning_for(features: Collection[str]) -> Tuning:
    """The tuning that was quickest on Skylake for Intel's processors, and on Zen 3 and Zen 4 for AMD's.

    Intel's own prefetcher stops at every page, while AMD's is only slowed by ours. Before Zen 4, a core reads
    faster from more places at once. But tensors tend to start at the same place in a page, so more streams than
    L1 has ways evict each other.
    """
    is_amd, is_zen4_or_later = "+sse4a" in features, "+sse4a" in features and "+avx512f" in features
    return Tuning(prefetch_bytes=0 if is_amd else 1024, most_streams=0 if is_zen4_or_later else 8)


class Loop:
    """Emits the body of `kernel(row, coefficients, control, totals, partials, scratch, start, stop)`.

    The first six are addresses: of the tensor's row, its group's coefficients, the control vector, the
    tensor's totals, its first block's partial results and the thread's scratch. `start` is a multiple of `BLOCK`.
    A value that changes in a loop is a variable on the stack, which LLVM moves into a register.
    """

    def __init__(
        self, builder: ir.IRBuilder, spec: KernelSpec, program: Program, arguments: Sequence[ir.Value]
    ) -> None:
        self.builder, self.program = builder, program
        self.row, self.coefficients, self.control, self.totals, self.partials, scratch = arguments[:-2]
        self.start, self.stop = arguments[-2:]
        self.dtypes = dict(spec.tensors)
        self.real = _STORED[spec.compute_dtype]
        self.bases = {name: self.read(self.row, _I64, COLUMNS + at) for at, name in enumerate(spec.columns)}
        self.bases[SCRATCH] = scratch
        self.mask: ir.Value | None = None
        self.uniforms: dict[int, ir.Value] = {}
        for position, instruction in enumerate(program.instructions):
            if instruction.uniform:
                self.uniforms[position] = self.uniform(instruction)
        if spec.quantised:
            step = builder.fptosi(self.read(self.read(self.row, _I64, COUNTER), _FLOAT, 0), _I32)
            seed_offset = builder.trunc(self.read(self.row, _I64, SEED_OFFSET), _I32)
            self.first_counter = builder.add(builder.mul(step, _I32(quantisation.STEP_STRIDE)), seed_offset)

    def emit(self, tuning: Tuning) -> None:
        builder, rest, self.ahead = self.builder, self.start, tuning.prefetch_bytes
        if 2 * len(self.program.tensor_names) <= tuning.most_streams:
            pairs = builder.sdiv(builder.sub(self.stop, self.start), _I64(2 * BLOCK))
            half = builder.mul(pairs, _I64(BLOCK))
            middle = builder.add(self.start, half)
            with for_range_slice(builder, self.start, middle, _I64(BLOCK)) as (first, _):
                lower, upper = self.vectors(first, builder.add(first, _I64(BLOCK)), [_I64(0), half])
                self.store_partials(first, lower)
                self.store_partials(builder.add(first, half), upper)
            rest = builder.add(middle, half)
        with for_range_slice(builder, rest, self.stop, _I64(BLOCK)) as (first, _):
            last = self.end_of_block(first)
            tail = builder.and_(last, _I64(-_LANES))
            (totals,) = self.vectors(first, tail, [_I64(0)])
            with for_range_slice(builder, tail, last, _I64(1)) as (index, _):
                self.elements(index, 1, totals)
            self.store_partials(first, totals)

    def store_scalars(self) -> None:
        """In place of `emit`, for a program that runs once for each tensor."""
        for name, position in self.program.stores:
            self.builder.store(
                self.resize(self.uniforms[position], self.real), self.pointer(self.bases[name], self.real, 0)
            )

    def end_of_block(self, first: ir.Value) -> ir.Value:
        end = self.builder.add(first, _I64(BLOCK))
        return self.builder.select(self.builder.icmp_signed("<", end, self.stop), end, self.stop)

    def vectors(self, start: ir.Value, stop: ir.Value, offsets: Sequence[ir.Value]) -> list[list[ir.Value]]:
        """One loop over a stretch of whole vectors at each of `offsets`. Returns each stretch's own sums."""
        stretches = [self.new_totals(_LANES) for _ in offsets]
        with for_range_slice(self.builder, start, stop, _I64(_LANES)) as (index, _):
            for offset, totals in zip(offsets, stretches, strict=True):
                shifted = self.builder.add(index, offset)
                self.prefetch(shifted)
                self.elements(shifted, _LANES, totals)
        return list(map(self.fold, stretches))

    def new_totals(self, lanes: int) -> list[ir.Value]:
        """A variable for each of the pass's reductions."""
        return [alloca_once_value(self.builder, self.neutral(op, lanes)) for op, _, _ in self.program.terms]

    def neutral(self, op: str, lanes: int) -> ir.Value:
        return ir.VectorType(self.real, lanes)([REDUCTIONS[op]] * lanes)

    def combine(self, op: str, total: ir.Value, term: ir.Value) -> ir.Value:
        if op == "sum":
            return self.builder.fadd(total, term)
        wins = self.builder.or_(self.compare(">", term, total), self.compare("!=", term, term))
        return self.builder.select(wins, term, total)

    def store_partials(self, first: ir.Value, totals: Sequence[ir.Value]) -> None:
        """Store the sums of the block that starts at element `first`."""
        builder = self.builder
        row = builder.mul(builder.sdiv(first, _I64(BLOCK)), _I64(len(totals)))
        for term, total in enumerate(totals):
            place = self.pointer(self.partials, _DOUBLE, builder.add(row, _I64(term)))
            builder.store(self.resize(builder.extract_element(builder.load(total), _I32(0)), _DOUBLE), place)

    def elements(self, index: ir.Value, lanes: int, totals: Sequence[ir.Value]) -> None:
        """Load, compute and store `lanes` elements, and add their terms to the variables `totals`."""
        values = dict(self.uniforms)
        for position, instruction in enumerate(self.program.instructions):
            operands = [values[operand] for operand in instruction.operands]
            if instruction.op == "load":
                values[position] = self.load(instruction.detail, index, lanes)
            elif instruction.op == "counter":
                counter = self.builder.add(self.first_counter, self.builder.trunc(index, _I32))
                first = self.spread(counter, lanes)
                values[position] = self.builder.add(first, first.type(list(range(lanes))))
            elif instruction.op == "inside":
                values[position] = self.mask or self.spread(_I1(1), lanes)
            elif instruction.op == "spread":
                values[position] = self.spread(operands[0], lanes)
            elif not instruction.uniform:
                values[position] = self.compute(instruction, operands)
        for column, position in self.program.stores:
            self.store(column, index, values[position])
        for total, (op, _, position) in zip(totals, self.program.terms, strict=True):
            term = values[position]
            if self.mask is not None:
                term = self.builder.select(self.mask, term, self.neutral(op, lanes))
            self.builder.store(self.combine(op, self.builder.load(total), term), total)

    def prefetch(self, index: ir.Value) -> None:
        for column in self.program.tensor_names if self.ahead else ():
            if not column.endswith(quantisation.SCALES):
                place = self.builder.bitcast(self.vector_pointer(column, index, 1), _I8.as_pointer())
                prefetch(self.builder, self.builder.gep(place, [_I64(self.ahead)]))

    def uniform(self, instruction: Instruction) -> ir.Value:
        match instruction.op:
            case "constant":
                return {"float": _DOUBLE, "int": _I32, "bool": _I1}[instruction.kind](instruction.detail)
            case "coefficient" | "multiplier":
                return self.read(self.coefficients, _DOUBLE, instruction.detail)
            case "total":
                return self.read(self.totals, _DOUBLE, instruction.detail)
            case "scalar":
                return self.resize(self.read(self.bases[instruction.detail], self.real, 0), _DOUBLE)
            case "numel":
                return self.builder.sitofp(self.read(self.row, _I64, NUMEL), _DOUBLE)
            case "factor":
                return self.read(self.control, _DOUBLE, FACTOR)
            case "rate":
                place = self.builder.add(self.read(self.row, _I64, GROUP), _I64(LEARNING_RATES))
                return self.read(self.control, _DOUBLE, place)
            case "step":
                return self.resize(self.read(self.read(self.row, _I64, COUNTER), _FLOAT, 0), _DOUBLE)
        return self.compute(instruction, [self.uniforms[operand] for operand in instruction.operands])

    def compute(self, instruction: Instruction, operands: Sequence[ir.Value]) -> ir.Value:
        builder, op, first = self.builder, instruction.op, operands[0]
        if op in COMPARISONS:
            return self.compare(op, *operands)
        if op in ("sqrt", "fabs", "copysign", *ROUNDINGS):
            return _call(builder, f"llvm.{op}.{_suffix(first.type)}", first.type, operands)
        if op in (*LIBRARY, *LIBRARY_OF_TWO):
            return self.from_library(op, operands)
        match op:
            case "where":
                return builder.select(*operands)
            case "block_max":
                largest = _call(builder, f"llvm.vector.reduce.smax.{_suffix(first.type)}", _I32, operands)
                return self.spread(largest, first.type.count)
            case "bits":
                return builder.bitcast(first, _like(first, _I32))
            case "from_bits":
                return builder.bitcast(first, _like(first, _FLOAT))
            case "round_to" if instruction.detail == torch.float16:
                return self.resize(self.resize(first, _HALF), self.real)
            case "round_to":
                return self.nearest_bfloat16(first)
        return getattr(builder, (_FLOAT_OPS if instruction.kind == "float" else _INT_OPS)[op])(*operands)

    def compare(self, op: str, left: ir.Value, right: ir.Value) -> ir.Value:
        if isinstance(_element(left), ir.IntType):
            return self.builder.icmp_signed(op, left, right)
        return (self.builder.fcmp_unordered if op == "!=" else self.builder.fcmp_ordered)(op, left, right)

    def from_library(self, name: str, operands: Sequence[ir.Value]) -> ir.Value:
        """Call a function of the C library, on each lane in turn."""
        builder, result = self.builder, operands[0]
        if not isinstance(result.type, ir.VectorType):
            return _call(builder, f"{name}f" if result.type == _FLOAT else name, result.type, operands)
        for lane in map(_I32, range(result.type.count)):
            single = self.from_library(name, [builder.extract_element(each, lane) for each in operands])
            result = builder.insert_element(result, single, lane)
        return result

    def nearest_bfloat16(self, value: ir.Value) -> ir.Value:
        """Rounding up a NaN with every payload bit set would carry into the sign, so a NaN is replaced."""
        builder, integers = self.builder, _like(value, _I32)
        whole, one, shift, half, upper = (
            builder.bitcast(value, integers),
            *(integers([number] * integers.count) for number in (1, 16, 0x7FFF, -0x10000)),
        )
        rounded = builder.add(builder.add(whole, half), builder.and_(builder.ashr(whole, shift), one))
        nan = value.type([float("nan")] * integers.count)
        return builder.select(
            self.compare("!=", value, value), nan, builder.bitcast(builder.and_(rounded, upper), value.type)
        )

    def load(self, column: str, index: ir.Value, lanes: int) -> ir.Value:
        builder, dtype = self.builder, self.dtypes[column]
        value = self.load_stored(column, index, lanes)
        if not dtype.is_floating_point:
            return (builder.sext if dtype.is_signed else builder.zext)(value, _like(value, _I32))
        if dtype == torch.bfloat16:
            wide = builder.zext(value, _like(value, _I32))
            value = builder.bitcast(builder.shl(wide, wide.type([16] * lanes)), _like(value, _FLOAT))
        return self.resize(value, self.real)

    def store(self, column: str, index: ir.Value, value: ir.Value) -> None:
        builder, dtype, lanes = self.builder, self.dtypes[column], value.type.count
        if dtype == torch.bfloat16:
            bits = builder.bitcast(value, _like(value, _I32))
            value = builder.ashr(bits, bits.type([16] * lanes))
        if isinstance(_STORED[dtype], ir.IntType):
            value = builder.trunc(value, _like(value, _STORED[dtype]))
        else:
            value = self.resize(value, _STORED[dtype])
        self.store_stored(column, index, value)

    def load_stored(self, column: str, index: ir.Value, lanes: int) -> ir.Value:
        """Elements in the type that they have in memory."""
        return self.builder.load(self.vector_pointer(column, index, lanes), align=1)

    def store_stored(self, column: str, index: ir.Value, value: ir.Value) -> None:
        self.builder.store(value, self.vector_pointer(column, index, value.type.count), align=1)

    def spread(self, value: ir.Value, lanes: int) -> ir.Value:
        if value.type == _DOUBLE:
            value = self.resize(value, self.real)
        vector = self.builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, _I32(0))
        return self.pick(vector, [0] * lanes)

    def fold(self, totals: Sequence[ir.Value]) -> list[ir.Value]:
        """Combine each variable's lanes pairwise, into a new variable of one lane."""
        folded = []
        for total, (op, _, _) in zip(totals, self.program.terms, strict=True):
            vector = self.builder.load(total)
            while half := vector.type.count // 2:
                vector = self.combine(
                    op, self.pick(vector, range(half)), self.pick(vector, range(half, 2 * half))
                )
            folded.append(alloca_once_value(self.builder, vector))
        return folded

    def pick(self, vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(lanes))(list(lanes)))

    def resize(self, value: ir.Value, element: ir.Type) -> ir.Value:
        """Convert between floating-point types."""
        widths = list(_FLOATS.values())
        widens = widths.index(element) > widths.index(_element(value))
        return (self.builder.fpext if widens else self.builder.fptrunc)(value, _like(value, element))

    def pointer(self, address: ir.Value, element: ir.Type, index: Any) -> ir.Value:
        base = self.builder.inttoptr(address, element.as_pointer())
        return self.builder.gep(base, [_I64(index) if isinstance(index, int) else index])

    def vector_pointer(self, column: str, index: ir.Value, lanes: int) -> ir.Value:
        element = _STORED[self.dtypes[column]]
        pointer = self.pointer(self.bases[column], element, index)
        return self.builder.bitcast(pointer, ir.VectorType(element, lanes).as_pointer())

    def read(self, address: ir.Value, element: ir.Type, index: Any) -> ir.Value:
        return self.builder.load(self.pointer(address, element, index))


class QuantisedLoop(Loop):
    """The loop for 8-bit quantised state. Each vector is one block of a row, whose elements share a scale.

    `start` and `stop` count each row's last block as padded. The padding is loaded as zeros, and reaches no result.
    """

    def emit(self, tuning: Tuning) -> None:
        builder, lanes, self.ahead = self.builder, quantisation.BLOCK, tuning.prefetch_bytes
        length = self.read(self.row, _I64, ROW_LENGTH)
        padded = builder.and_(builder.add(length, _I64(lanes - 1)), _I64(-lanes))
        with for_range_slice(builder, self.start, self.stop, _I64(BLOCK)) as (first, _):
            row_start = alloca_once_value(builder, builder.mul(builder.sdiv(first, padded), length))
            place_in_row = alloca_once_value(builder, builder.srem(first, padded))
            totals = self.new_totals(lanes)
            with for_range_slice(builder, first, self.end_of_block(first), _I64(lanes)) as (index, _):
                row, place = builder.load(row_start), builder.load(place_in_row)
                self.block = builder.sdiv(index, _I64(lanes))
                self.one_block(builder.add(row, place), lanes, builder.sub(length, place), totals)
                place = builder.add(place, _I64(lanes))
                has_ended = builder.icmp_signed("==", place, padded)
                builder.store(builder.select(has_ended, builder.add(row, length), row), row_start)
                builder.store(builder.select(has_ended, _I64(0), place), place_in_row)
            self.store_partials(first, self.fold(totals))

    def one_block(self, index: ir.Value, lanes: int, left: ir.Value, totals: Sequence[ir.Value]) -> None:
        """`left` is the number of elements from here to the row's end."""
        builder, self.mask = self.builder, None
        self.prefetch(index)
        with builder.if_else(builder.icmp_signed(">=", left, _I64(lanes)), likely=True) as (whole, partial):
            with whole:
                self.elements(index, lanes, totals)
            with partial:
                count = self.spread(builder.trunc(left, _I32), lanes)
                self.mask = builder.icmp_signed("<", count.type(list(range(lanes))), count)
                self.elements(index, lanes, totals)

    def load_stored(self, column: str, index: ir.Value, lanes: int) -> ir.Value:
        if column.endswith(quantisation.SCALES):
            return self.spread(self.read(self.bases[column], _I8, self.block), lanes)
        if self.mask is None:
            return super().load_stored(column, index, lanes)
        pointer = self.vector_pointer(column, index, lanes)
        kind = pointer.type.pointee
        operands = [pointer, _I32(1), self.mask, ir.Constant(kind, None)]
        return _call(self.builder, f"llvm.masked.load.{_suffix(kind)}.p0", kind, operands)

    def store_stored(self, column: str, index: ir.Value, value: ir.Value) -> None:
        if column.endswith(quantisation.SCALES):
            place = self.pointer(self.bases[column], _I8, self.block)
            self.builder.store(self.builder.extract_element(value, _I32(0)), place)
        elif self.mask is None:
            super().store_stored(column, index, value)
        else:
            operands = [value, self.vector_pointer(column, index, value.type.count), _I32(1), self.mask]
            _call(self.builder, f"llvm.masked.store.{_suffix(value.type)}.p0", ir.VoidType(), operands)


def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Start reading a byte's line into the cache. No address can fault."""
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, _I32(0), _I32(3), _I32(1)])


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, operands)


def _suffix(kind: ir.Type) -> str:
    """A type as the names of LLVM's intrinsics spell it: "f64", "v16f32"."""
    is_vector = isinstance(kind, ir.VectorType)
    return f"v{kind.count}{kind.element.intrinsic_name}" if is_vector else kind.intrinsic_name


def _element(value: ir.Value) -> ir.Type:
    return value.type.element if isinstance(value.type, ir.VectorType) else value.type


def _like(value: ir.Value, element: ir.Type) -> ir.Type:
    """`element`, in as many lanes as `value` has."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element
