"""Quantised codes into the tensor cores' left operand on Hopper, a word and a few instructions a
thread. Pallas cannot say this, because it has no way to take a word for two bfloat16."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Float

from pallas_kernels.hopper import MATRIX, TILE, Ref
from pallas_kernels.quantized import Element, span

INT4_BIAS = 128
"""What `unpack` adds to int4 codes: from there on, the last bit of a bfloat16 counts 1."""

# A warp has 16 outputs. Each thread has one word of two of them, which are 8 apart.
_WORDS = plgpu.Layout.TILED(plgpu.Tiling(((4 * TILE,), (64,), (32,), (1,))), (-4,), (-2,), -1)

# Each makes a pair of bfloat16 in $0, out of one field from each half of the word in $1. A small
# float's bits go where a bfloat16 has its sign and the border of exponent and fraction, and a power
# of two then mends the exponent's bias, of subnormal codes too.
_INT4 = "shr.b32 a, $1, {}; lop3.b32 $0, a, 0x000F000F, 0x43004300, 0xEA;"
_E4M3 = """
    shl.b32 a, $1, {}; {}.b32 b, $1, 4; and.b32 b, b, 0x07F007F0;
    lop3.b32 a, a, 0x80008000, b, 0xEA; mov.b32 b, 0x7B807B80; mul.rn.bf16x2 $0, a, b;
"""
# The product is two copies of the nibble: one for its sign, and one for the rest.
_E2M1 = """
    shr.b32 a, $1, {}; and.b32 a, a, {}; mul.lo.u32 a, a, {}; and.b32 a, a, 0x81C081C0;
    mov.b32 b, 0x7E807E80; mul.rn.bf16x2 $0, a, b;
"""
PAIRS: dict[Element, list[str]] = {
    "int4": [_INT4.format(shift) for shift in (0, 4, 8, 12)],
    "e4m3": [_E4M3.format(8, "shl"), _E4M3.format(0, "shr")],
    "e2m1": [
        _E2M1.format(byte, 0x000F000F << nibble, 0x1040 >> nibble)
        for byte in (0, 8)
        for nibble in (0, 4)
    ],
}


def unpack(codes: Ref, element: Element) -> Float[Array, "tile inputs"]:
    """The values of some spans of 64 outputs' codes, which are in shared memory."""
    shape = TILE, codes.shape[0] * span(element)
    result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.bfloat16), MATRIX)

    @plgpu.inline_mgpu(arg_types=(_WORDS,), return_type=result)
    def run(_: Any, words: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        i32, pair = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), ir.BF16Type.get())

        def convert(word: ir.Value, code: str) -> ir.Value:
            block = f"{{.reg .b32 a, b; {code}}}"
            bits = llvm.inline_asm(i32, [utils.bitcast(word, i32)], block, "=r,r")
            return utils.bitcast(bits, pair)

        pairs = [
            convert(word, code)
            for both in words.registers.reshape(-1, 2)
            for code in PAIRS[element]
            for word in both
        ]
        registers = np.array(pairs, object).reshape(mgpu.WGMMA_LAYOUT.registers_shape(shape))
        return mgpu.FragmentedArray(
            _registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None
        )

    return run(plgpu.load(codes, layout=_WORDS, optimized=False))
