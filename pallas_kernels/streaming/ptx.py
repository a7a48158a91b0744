"""Inline PTX with no result, for what Pallas has no operation for."""

from collections.abc import Sequence
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array

from pallas_kernels.hopper import MATRIX, Ref

# JAX 0.12 must be told that inline code leaves an input as it is, and JAX 0.11 cannot be.
_INPUT = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def run(
    code: str,
    *,
    inputs: Sequence[Ref] = (),
    shared: Sequence[Ref] = (),
    values: Sequence[Array] = (),
) -> None:
    """$0, $1, ... are the refs' addresses, and then the thread's own 32-bit numbers of `values`."""
    layouts = [MATRIX if value.ndim else plgpu.Layout.WG_SPLAT(()) for value in values]
    types = [_INPUT] * len(inputs) + [plgpu.RefType()] * len(shared) + layouts

    @plgpu.inline_mgpu(arg_types=tuple(types))
    def emit(_: Any, *args: Any) -> None:
        i32, i64 = (ir.IntegerType.get_signless(bits) for bits in (32, 64))
        operands = []
        for arg in args:
            if not isinstance(arg, mgpu.FragmentedArray):
                size = i32 if utils.is_smem_ref(arg) else i64
                operands.append(llvm.ptrtoint(size, utils.memref_ptr(arg)))
            elif arg.shape:
                numbers = (vector.extract(x, [], [n]) for x in arg.registers.flat for n in (0, 1))
                operands += [utils.bitcast(number, i32) for number in numbers]
            else:
                operands.append(arg.registers.item())
        constraints = ",".join([*("r" if x.type == i32 else "l" for x in operands), "~{memory}"])
        void = ir.Type.parse("!llvm.void")
        llvm.inline_asm(void, operands, f"{{{code}}}", constraints, has_side_effects=True)

    emit(*inputs, *shared, *values)
