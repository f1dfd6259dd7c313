"""Translates a pass into the source of a Triton kernel.

Each program takes one chunk of one tensor. Tiles that are whole and aligned get an unmasked loop, which
lets Triton use 128-bit accesses. The rest get a masked loop. Both add to the same running sums, lane by
lane, so the result does not depend on which of them ran.

With 8-bit quantised state, each line of a tile is one block of elements that share a scale. Positions then count
each row of the weight as padded to whole blocks. Only rows that need no padding can get the unmasked loop.
"""

import hashlib
import linecache
import math
import struct
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from longstride.backends import control, interpreter, protocol
from longstride.backends.triton import kernels
from longstride.rule.passes import GRAD_SQUARES, KernelSpec, passes_of
from longstride.rule.quantisation import BLOCK, SCALES, STEP_STRIDE
from longstride.rule.trace import LIBRARY, LIBRARY_OF_TWO, REDUCTIONS, ROUNDINGS, Instruction, Program

CHUNK = 8192
_TILE = 1024  # The number of elements in one iteration of a loop.
_STEP = "tl.load(counter.to(tl.pointer_type(tl.float32)), length > 0, other=1.0)"


@cache
def kernel(spec: KernelSpec, program: Program) -> Any:
    """`kernel(table, owners, coefficients, width, control, totals, partials)`, for each chunk or each tensor."""
    return _define(program.name, _Writer(spec, program).source())


@cache
def _define(name: str, text: str) -> Any:
    # Triton reads a kernel's source through `inspect`, which looks in the line cache.
    path = f"<longstride {name} {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    namespace = {"tl": tl, "__name__": __name__, "libdevice": _OnHost() if kernels.INTERPRETED else libdevice}
    namespace |= {each: getattr(kernels, each) for each in ("larger", "largest", "nearest_bfloat16")}
    exec(compile(text, path, "exec"), namespace)
    return triton.jit(namespace[name], do_not_specialize=["width"])


class _OnHost:
    """Takes the place of CUDA's maths library in Triton's interpreter, which has none."""

    def __getattr__(self, name: str) -> Any:
        def function(*operands: Any) -> Any:
            data = interpreter.OPERATIONS[name](
                *(torch.from_numpy(each.handle.data.copy()) for each in operands)
            ).numpy()
            like = max(operands, key=lambda each: len(each.shape))
            return tl.tensor(type(like.handle)(data, like.handle.dtype), like.type)

        return function


class _Writer:
    def __init__(self, spec: KernelSpec, program: Program) -> None:
        self.spec, self.program = spec, program
        self.dtypes = dict(spec.tensors)
        self.real = _stored(spec.compute_dtype)
        # The gradients' norm is taken before it is known whether the step is skipped.
        self.skips = program != GRAD_SQUARES

    def source(self) -> str:
        lines = self.for_a_tensor() if self.program.name == "finish" else self.for_a_chunk()
        head = f"def {self.program.name}(table, owners, coefficients, width, control, totals, partials):\n"
        return head + "".join(f"    {line}\n" for line in lines)

    def opening(self, *length: str) -> list[str]:
        """The lines that compute the values for the whole `tensor`. They set `length` to 0 if there is no work."""
        return [
            f"row = table + tensor * {protocol.COLUMNS + len(self.spec.columns)}",
            f"group = tl.load(row + {protocol.GROUP})",
            *length,
            f"counter = tl.load(row + {protocol.COUNTER})",
            f"length = tl.where(counter != {protocol.NO_GRAD}, length, 0)",
            *(
                [f"length = tl.where(tl.load(control + {control.SKIP}) == 0, length, 0)"]
                if self.skips
                else []
            ),
            *self.values(in_loop=False),
        ]

    def for_a_tensor(self) -> list[str]:
        return [
            "tensor = tl.program_id(0).to(tl.int64)",
            *self.opening("length = tl.full([], 1, tl.int32)"),
            # Every thread must have read the scalars before one of them writes.
            "tl.debug_barrier()",
            *(
                f"tl.store({self.scalar(name)}, v{at}.to({self.real}), length > 0)"
                for name, at in self.program.stores
            ),
        ]

    def scalar(self, name: str) -> str:
        return f"{self.address(name)}.to(tl.pointer_type({self.real}))"

    def address(self, name: str) -> str:
        return f"tl.load(row + {protocol.COLUMNS + self.spec.columns.index(name)})"

    def for_a_chunk(self) -> list[str]:
        program, columns = self.program, self.program.tensor_names
        lines = [
            "chunk = tl.program_id(0).to(tl.int64)",
            "tensor = tl.load(owners + chunk).to(tl.int64)",
            *self.opening(
                f"start = (chunk - tl.load(row + {protocol.FIRST_BLOCK})) * {CHUNK}",
                f"length = tl.minimum(tl.load(row + {protocol.SIZE}) - start, {CHUNK}).to(tl.int32)",
            ),
        ]
        if self.spec.quantised:
            step = f"{_STEP}.to(tl.int64) * {STEP_STRIDE}"
            lines.append(f"first_counter = tl.load(row + {protocol.SEED_OFFSET}) + start + {step}")
        shape = f"[{_TILE}]"
        if self.spec.has_blocks:
            shape = f"[{_TILE // BLOCK}, {BLOCK}]"
            lines += [
                f"row_length = tl.load(row + {protocol.ROW_LENGTH})",
                f"padded = (row_length + {BLOCK - 1}) // {BLOCK} * {BLOCK}",
                f"line = tl.arange(0, {_TILE // BLOCK})[:, None]",
                f"lane = tl.arange(0, {BLOCK})[None, :]",
            ]
        for name in columns:
            stored = f"tl.pointer_type({_stored(self.dtypes[name])})"
            if name.endswith(SCALES):
                lines.append(f"{name} = ({self.address(name)} + start // {BLOCK}).to({stored})")
                continue
            lines += [
                f"{name}_address = {self.address(name)} + start * {self.dtypes[name].itemsize}",
                f"{name}_any = {name}_address.to({stored})",
                # The alignment hint must be on the pointer. `& -16` makes it true, and gives it a separate value.
                f"{name}_wide = tl.multiple_of(({name}_address & -16).to({stored}), 16)",
            ]
        misaligned = " | ".join(f"{name}_address" for name in columns if not name.endswith(SCALES)) or "start"
        if self.spec.has_blocks:
            misaligned += " | (padded != row_length).to(tl.int64)"
        lines += [
            f"wide_length = tl.where((({misaligned}) & 15) == 0, length // {_TILE} * {_TILE}, 0)",
            *(
                f"total{column} = tl.full({shape}, {_neutral(op)}, {self.real})"
                for op, column, _ in program.terms
            ),
            f"for offset in range(0, wide_length, {_TILE}):",
            *(f"    {line}" for line in self.loop(masked=False)),
            f"for offset in range(wide_length, length, {_TILE}):",
            *(f"    {line}" for line in self.loop(masked=True)),
        ]
        for op, column, _ in program.terms:
            place = f"partials + {column} * tl.num_programs(0) + chunk"
            # A skipped step leaves the totals as they were. A weight without a gradient adds zero to the norm.
            mask = ", mask=length > 0" if self.skips else ""
            lines.append(
                f"tl.store({place}, {'tl.sum' if op == 'sum' else 'largest'}(total{column}.to(tl.float64)){mask})"
            )
        return lines

    def loop(self, *, masked: bool) -> list[str]:
        def access(name: str) -> tuple[str, str]:
            """A tensor's pointers, and their mask."""
            if name.endswith(SCALES):
                return f"{name} + offset // {BLOCK} + line", ", mask=first < length" if masked else ""
            return (f"{name}_any + index", ", mask=inside") if masked else (f"{name}_wide + index", "")

        lines = self.indices(masked=masked)
        for instruction in self.program.instructions:
            if instruction.op == "load":
                pointers, mask = access(instruction.detail)
                other = ", other=0" if masked else ""
                lines.append(f"{instruction.detail}_stored = tl.load({pointers}{mask}{other})")
        lines += self.values(in_loop=True)
        for name, position in self.program.stores:
            value, (pointers, mask) = f"v{position}", access(name)
            if self.dtypes[name] == torch.bfloat16:
                value = f"({value}.to(tl.int32, bitcast=True) >> 16)"
            lines.append(f"tl.store({pointers}, {value}.to({_stored(self.dtypes[name])}){mask})")
        for op, column, position in self.program.terms:
            value = f"tl.where(inside, v{position}, {_neutral(op)})" if masked else f"v{position}"
            combined = f"total{column} + {value}" if op == "sum" else f"larger(total{column}, {value})"
            lines.append(f"total{column} = {combined}")
        return lines

    def indices(self, *, masked: bool) -> list[str]:
        """The lines that define `index`, from the chunk's start, and for a masked loop `inside`."""
        offset = "offset" if masked else f"tl.multiple_of(offset, {_TILE})"
        if not self.spec.has_blocks:
            index = f"index = {offset} + tl.arange(0, {_TILE})"
            return [index, "inside = index < length"] if masked else [index]
        lines = [f"first = {offset} + line * {BLOCK}"]
        if not masked:
            return [*lines, "index = first + lane", "inside = tl.full(index.shape, 1, tl.int1)"]
        return [
            *lines,
            "place = (start + first) % padded + lane",
            "index = (start + first) // padded * row_length + place - start",
            "inside = (first < length) & (place < row_length)",
        ]

    def values(self, *, in_loop: bool) -> list[str]:
        lines: list[str] = []
        is_tile: list[bool] = []
        for position, item in enumerate(self.program.instructions):
            is_tile.append(
                item.in_loop and (not item.operands or any(is_tile[each] for each in item.operands))
            )
            text = self.expression(item)
            if item.kind == "bool" and not item.uniform and not is_tile[position]:
                # The interpreter would broadcast a comparison of two single floats as floats.
                text = f"({text}).to(tl.int32) != 0"
            if item.in_loop == in_loop:
                lines.append(f"v{position} = {text}")
        return lines

    def expression(self, instruction: Instruction) -> str:
        op, detail = instruction.op, instruction.detail
        operands = [f"v{position}" for position in instruction.operands]
        # Triton's plain float32 division and root are approximate.
        is_single = not instruction.uniform and self.real == "tl.float32"
        match op:
            case "constant":
                return _constant(instruction)
            case "coefficient" | "multiplier":
                return f"tl.load(coefficients + group * width + {detail})"
            case "total":
                return f"tl.load(totals + {passes_of(self.spec).total_count} * tensor + {detail})"
            case "scalar":
                return f"tl.load({self.scalar(detail)}, length > 0, other=0.0).to(tl.float64)"
            case "numel":
                return f"tl.load(row + {protocol.NUMEL}).to(tl.float64)"
            case "inside":
                return "inside"
            case "factor":
                return f"tl.load(control + {control.FACTOR})"
            case "rate":
                return f"tl.load(control + {control.LEARNING_RATES} + group)"
            case "step":
                return f"{_STEP}.to(tl.float64)"
            case "load" if self.dtypes[detail] == torch.bfloat16:
                return f"({detail}_stored.to(tl.int32) << 16).to(tl.float32, bitcast=True).to({self.real})"
            case "load":
                return f"{detail}_stored.to({self.real if instruction.kind == 'float' else 'tl.int32'})"
            case "spread":
                return f"{operands[0]}.to({self.real})" if instruction.kind == "float" else operands[0]
            case "bits" | "from_bits":
                return f"{operands[0]}.to({'tl.int32' if op == 'bits' else 'tl.float32'}, bitcast=True)"
            case "counter":
                return "first_counter.to(tl.int32) + index.to(tl.int32)"
            case "block_max":
                return f"tl.max({operands[0]}, axis=1, keep_dims=True)"
            case "round_to" if detail == torch.float16:
                return f"{operands[0]}.to(tl.float16).to({self.real})"
            case "round_to":
                return f"nearest_bfloat16({operands[0]})"
            case "sqrt" if is_single:
                return f"tl.sqrt_rn({operands[0]})"
            case "/" if is_single:
                return f"tl.div_rn({', '.join(operands)})"
            case "where" | "sqrt" | "fabs":
                return f"tl.{op.removeprefix('f')}({', '.join(operands)})"
            case _ if op in (*ROUNDINGS, *LIBRARY, *LIBRARY_OF_TWO):
                return f"libdevice.{op}({', '.join(operands)})"
        return f" {op} ".join(operands)


def _stored(dtype: torch.dtype) -> str:
    """Triton's type in memory. bfloat16 travels as its bits: its codec has rounded it, and every GPU has int16."""
    return "tl.int16" if dtype == torch.bfloat16 else str(dtype).replace("torch.", "tl.")


def _neutral(op: str) -> str:
    return f"float('{REDUCTIONS[op]}')"


def _constant(instruction: Instruction) -> str:
    if instruction.kind != "float":
        return f"tl.full([], {instruction.detail}, {'tl.int32' if instruction.kind == 'int' else 'tl.int1'})"
    if math.isfinite(instruction.detail):
        return f"tl.full([], {instruction.detail!r}, tl.float64)"
    (bits,) = struct.unpack("q", struct.pack("d", instruction.detail))
    return f"tl.full([], {bits}, tl.int64).to(tl.float64, bitcast=True)"
