"""Two operations that Numba lacks, for sums that stay in vector registers.

Each is a plain function, which is its definition, and the machine code that stands in for it.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, type_callable
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from tabpg.arrays import CACHE_LINE, Floats

# The doubles in one register. It may decide a kernel's speed, but never its result.
VECTOR_LENGTH = 8 if "+avx512f" in get_host_cpu_features().split(",") else 4


def on_stack(rows: int, columns: int, dtype: Any) -> NDArray[Any]:
    """Zeros of a constant shape. They die with the kernel, so they must not be returned.

    They start on a cache line, and the compiler knows their address and that nothing overlaps them.
    """
    return np.zeros((rows, columns), dtype)


def add_multiple(sums: Floats, width: int, weight: float, source: Floats, at: Any) -> None:
    """Add `weight` times `width` entries of `source`, from flat index `at`, to a row of sums.

    The width is a constant. So short a loop is unrolled into scalars, and takes five times as long.
    """
    sums[..., :width] += weight * source.ravel()[int(at) + np.arange(width)]


@type_callable(on_stack)
def _type_on_stack(context: Any) -> Any:
    def typer(rows: Any, columns: Any, dtype: Any) -> Any:
        constant = all(isinstance(size, types.IntegerLiteral) for size in (rows, columns))
        return types.Array(dtype.dtype, 2, "C") if constant else None

    return typer


@lower_builtin(on_stack, types.IntegerLiteral, types.IntegerLiteral, types.Any)
def _lower_on_stack(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, (rows, columns) = signature.return_type, (arg.literal_value for arg in signature.args[:2])
    entry = context.get_data_type(kind.dtype)
    data, size = cgutils.alloca_once(builder, entry, rows * columns), context.get_abi_sizeof(entry)
    data.align = CACHE_LINE
    cgutils.memset(builder, data, context.get_constant(types.intp, rows * columns * size), 0)
    shape, strides = (
        [context.get_constant(types.intp, number) for number in pair]
        for pair in ((rows, columns), (columns * size, size))
    )
    array = context.make_array(kind)(context, builder)
    return populate_array(array, data, shape, strides, size, meminfo=None)._getvalue()


@type_callable(add_multiple)
def _type_add_multiple(context: Any) -> Any:
    def typer(sums: Any, width: Any, weight: Any, source: Any, at: Any) -> Any:
        doubles = sums.dtype == weight == source.dtype == types.float64
        fits = doubles and sums.layout == source.layout == "C" and at.bitwidth == 64
        return types.none if fits and isinstance(width, types.IntegerLiteral) else None

    return typer


@lower_builtin(add_multiple, types.VarArg(types.Any))
def _lower_add_multiple(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kinds, width = signature.args, signature.args[1].literal_value
    vector, lane = ir.VectorType(ir.DoubleType(), width), ir.IntType(32)
    sums, source = (context.make_array(kinds[i])(context, builder, values[i]).data for i in (0, 3))
    sums, source = (
        builder.bitcast(pointer, vector.as_pointer())
        for pointer in (sums, builder.gep(source, [values[4]]))
    )
    weight = builder.insert_element(vector(None), values[2], lane(0))
    weights = builder.shuffle_vector(weight, weight, ir.VectorType(lane, width)(None))
    term = builder.fmul(weights, builder.load(source, align=8), flags=["contract"])
    total = builder.fadd(builder.load(sums, align=8), term, flags=["contract"])
    builder.store(total, sums, align=8)
    return context.get_dummy_value()
