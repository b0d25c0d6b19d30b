"""Products and gathers read a packed matrix as it is, so that it is never unpacked as a whole."""

from outboard_kernels.dtypes import FLOATS
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.packed import Codes
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.rewrites.registry import rule


def _matrix_behind(value: Value) -> tuple[Value, bool] | None:
    """Return the "dequantize" that a value stands for, and whether it is transposed."""
    steps = p.unpacking_steps(value)
    transposes = sum(step.primitive == "transpose" for step in steps)
    return (steps[0], transposes % 2 == 1) if steps else None


@rule("matmul")
def multiply_packed(product: Value) -> Value | None:
    a, b = product.operands
    if found := _matrix_behind(b):
        matrix, is_transposed = found
        return p.packed_matmul(a, matrix.operands, matrix.params["packing"], int(is_transposed))
    if _matrix_behind(a):
        return (b.transpose(1, 0) @ a.transpose(1, 0)).transpose(1, 0)
    return None


@rule("gather")
def gather_packed(picked: Value) -> Value | None:
    """Pick the codes with their blocks' scales and zero points, and dequantise only those."""
    table, indices = picked.operands
    if not (found := _matrix_behind(table)) or len(found[0].operands) > 3:
        return None
    matrix, is_transposed = found
    axis, packing = picked.params["axis"] ^ is_transposed, matrix.params["packing"]
    codes, *tables = matrix.operands

    def pick(x: Value, positions: Value) -> Value:
        if axis == 0 or x.dtype in FLOATS:
            return p.gather(x, positions, axis)
        return Codes(packing.bits, packing.is_signed).at(x, positions)

    blocks = indices // packing.block[axis]
    operands = [pick(codes, indices), *(pick(x, blocks) for x in tables)]
    if axis == 0:
        part = packing._replace(shape=(indices.size, packing.shape[1]), block=(1, packing.block[1]))
    else:
        shape, block = (packing.shape[0], indices.size), (packing.block[0], 1)
        part = packing._replace(shape=shape, block=block, bits=8)
    y = p.dequantize(operands, part, matrix.dtype).astype(picked.dtype)
    return y.transpose(1, 0) if is_transposed else y
