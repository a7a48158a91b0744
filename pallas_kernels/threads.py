"""What Pallas cannot say on Hopper: memory accesses at an address of each thread's own.

Each function is an instruction or two of PTX. An array of shape `(128,)` holds one number for each
thread of a warpgroup.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Bool, Float, Int, Num

from pallas_kernels import hopper
from pallas_kernels.hopper import Ref

WARP, WARPGROUP = 32, 128

_EACH = plgpu.Layout.WG_STRIDED((WARPGROUP,), vec_size=1)
# JAX 0.12 must be told that inline code leaves an input as it is, and JAX 0.11 cannot be.
_INPUT = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()
_OPERAND = plgpu.RefType((plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)))  # type: ignore[abstract]
_HALVES = {jnp.dtype(jnp.bfloat16): "bf16", jnp.dtype(jnp.float16): "f16"}


def ids() -> Int[Array, " threads"]:
    """0, 1, 2, ... over a warpgroup."""
    return plgpu.broadcasted_iota(jnp.int32, (WARPGROUP,), 0, layout=_EACH)


def each(value: int) -> Int[Array, " threads"]:
    """`value` in every thread."""
    return plgpu.layout_cast(jnp.full((WARPGROUP,), value, jnp.int32), _EACH)


def shuffle(x: Num[Array, " threads"], lane: Int[Array, " threads"]) -> Num[Array, " threads"]:
    """What another thread of the same warp holds. `lane` wraps around."""
    return _ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [x, lane], results=[x.dtype])[0]


def sync_block() -> None:
    """Waits for every thread of the block."""
    _ptx("bar.sync 0;", [])


def counters(size: int) -> pl.MemoryRef:
    """Shared memory for `clear`, `add` and `read`."""
    return plgpu.SMEM((size,), jnp.int32)


def clear(ref: Ref, index: Int[Array, " threads"]) -> None:
    _ptx("{.reg .b32 a; mad.lo.s32 a, $1, 4, $0; st.shared.b32 [a], 0;}", [ref, index])


def add(
    ref: Ref, index: Int[Array, " threads"], amount: Array | int, where: Bool[Array, " threads"]
) -> None:
    """`ref[index] += amount`, atomically."""
    # Hardware counts the threads that add a constant 1 to one address, instead of queueing them.
    operand, extra = (amount, []) if isinstance(amount, int) else ("$3", [amount])
    _ptx(
        "{.reg .b32 a; .reg .pred p; mad.lo.s32 a, $1, 4, $0; setp.ne.b32 p, $2, 0;"
        f"@p red.shared.add.u32 [a], {operand};}}",
        [ref, index, where.astype(jnp.int32), *extra],
    )


def read(ref: Ref, index: Int[Array, " threads"]) -> Int[Array, " threads"]:
    code = "{.reg .b32 a; mad.lo.s32 a, $2, 4, $1; ld.shared.b32 $0, [a];}"
    return _ptx(code, [ref, index], results=[jnp.int32])[0]


def load_four(ref: Ref, index: Int[Array, " threads"]) -> list[Float[Array, " threads"]]:
    """`ref[index : index + 4]`, from float32 in global memory. `index` is a multiple of 4."""
    code = "{.reg .b64 a; mad.wide.s32 a, $5, 4, $4; ld.global.nc.v4.b32 {$0, $1, $2, $3}, [a];}"
    return _ptx(code, [ref, index], results=[jnp.float32] * 4, types=[_INPUT, _EACH])


def load(ref: Ref, row: Array | int, column: Int[Array, " threads"]) -> Float[Array, " threads"]:
    """`ref[row, column]` as float32, from floats in global memory that no thread writes."""
    read = "ld.global.nc.b32 $0, [a];"
    if half := _HALVES.get(ref.dtype):
        read = f"ld.global.nc.b16 h, [a]; cvt.f32.{half} $0, h;"
    operands, types = [ref, each(0) + row, column], [_INPUT, _EACH, _EACH]
    return _ptx(f"{{{_address(ref, 1)} {read}}}", operands, results=[jnp.float32], types=types)[0]


def store(
    ref: Ref,
    row: Array,
    column: Int[Array, " threads"],
    value: Float[Array, " threads"],
    where: Bool[Array, " threads"],
) -> None:
    """`ref[row, column] = value`, from float32 to a 16-bit type in global memory."""
    write = f"cvt.rn.{_HALVES[ref.dtype]}.f32 h, $3; setp.ne.b32 p, $4, 0; @p st.global.b16 [a], h;"
    operands = [ref, each(0) + row, column, value, where.astype(jnp.int32)]
    _ptx(f"{{.reg .pred p; {_address(ref, 0)} {write}}}", operands)


def _address(ref: Ref, first: int) -> str:
    """Puts into `a` the place of three operands: a matrix, a row and a column."""
    size = ref.dtype.itemsize
    return (
        f".reg .b64 a; .reg .b16 h; mad.wide.s32 a, ${first + 1}, {size * ref.shape[1]}, ${first};"
        f"mad.wide.s32 a, ${first + 2}, {size}, a;"
    )


def start_gather(source: Ref, rows: Int[Array, " tile"], tile: Ref, half: Array) -> None:
    """Starts copying `source[rows]` to a `hopper.operand`, with zeros for a negative row.

    Two warpgroups share the work: each moves one `half` of every 64 columns. Hopper's copy engine
    cannot gather, so each thread asks for 16 bytes at a time.
    """
    width = tile.shape[1]
    blocks = width // 64
    # In this layout a thread has two rows, 8 apart, and shares them with three neighbours.
    # The tile is blocks of 8 rows by 128 bytes, in which piece p of row r is at p ^ r.
    code = """{
        .reg .b32 t, row, piece, to, size; .reg .b64 from;
        mov.u32 t, %tid.x; bfe.u32 row, t, 2, 3;
        and.b32 piece, t, 3; mad.lo.u32 piece, $4, 4, piece;
        bfe.u32 t, t, 5, 2; mad.lo.u32 to, t, WARP_BYTES, $1; mad.lo.u32 to, row, 128, to;
        xor.b32 t, piece, row; mad.lo.u32 to, t, 16, to;
    """.replace("WARP_BYTES", str(2 * blocks * 1024))
    for second in range(2):
        code += f"""
            slct.u32.s32 size, 16, 0, ${2 + second}; max.s32 row, ${2 + second}, 0;
            mad.wide.u32 from, row, {2 * width}, $0; mad.wide.u32 from, piece, 16, from;
        """
        for block in range(blocks):
            to, source_offset = (second * blocks + block) * 1024, block * 128
            code += (
                f"cp.async.cg.shared.global.L2::128B [to+{to}], [from+{source_offset}], 16, size;"
            )
    types = [_INPUT, _OPERAND, hopper.ROWS, plgpu.Layout.WG_SPLAT(())]
    _ptx(code + "}", [source, tile, rows, half], types=types)


def start_fp8_gather(source: Ref, rows: Int[Array, " tile"], tile: Ref, half: Array) -> None:
    """`start_gather` into plain shared memory. Each `half` moves eight rows of every sixteen."""
    width = tile.shape[1]
    code = f"""{{
        .reg .b32 t, row, piece, to, size; .reg .b64 from;
        mov.u32 t, %tid.x; bfe.u32 row, t, 2, 3; and.b32 piece, t, 3; bfe.u32 t, t, 5, 2;
        mad.lo.u32 row, t, 16, row; mad.lo.u32 row, $4, 8, row;
        mad.lo.u32 to, row, {width}, $1; mad.lo.u32 to, piece, 16, to;
        neg.s32 t, $4; slct.s32.s32 row, $2, $3, t;
        slct.u32.s32 size, 16, 0, row; max.s32 row, row, 0;
        mad.wide.u32 from, row, {width}, $0; mad.wide.u32 from, piece, 16, from;
    """
    for offset in range(0, width, 64):
        code += f"cp.async.cg.shared.global.L2::64B [to+{offset}], [from+{offset}], 16, size;"
    types = [_INPUT, plgpu.RefType(), hopper.ROWS, plgpu.Layout.WG_SPLAT(())]
    _ptx(code + "}", [source, tile, rows, half], types=types)


def end_gathers() -> None:
    """Makes one group of the copies started since the last group, even if there are none."""
    _ptx("cp.async.commit_group;", [])


def wait_for_gathers(but: int) -> None:
    """Waits for all of this thread's groups of copies but the newest `but`."""
    _ptx(f"cp.async.wait_group {but};", [])


def _ptx(
    code: str, operands: Sequence[Any], *, results: Sequence[Any] = (), types: Sequence[Any] = ()
) -> list[Array]:
    """Runs `code`, in which $0, $1, ... are the results and then the operands.

    A ref stands for its address, and an array for each of the thread's own elements.
    """
    types = types or [_EACH if isinstance(x, jax.Array) else plgpu.RefType() for x in operands]
    shapes = [plgpu.ShapeDtypeStruct((WARPGROUP,), jnp.dtype(jnp.int32), _EACH) for _ in results]

    @plgpu.inline_mgpu(arg_types=tuple(types), return_type=shapes)
    def run(_: Any, *args: Any) -> list[mgpu.FragmentedArray]:
        i32, i64 = (ir.IntegerType.get_signless(bits) for bits in (32, 64))
        values = []
        for arg in args:
            if isinstance(arg, mgpu.FragmentedArray):
                values += [utils.bitcast(register, i32) for register in arg.registers.flat]
            else:
                size = i32 if utils.is_smem_ref(arg) else i64
                values.append(llvm.ptrtoint(size, utils.memref_ptr(arg)))
        constraints = ["=r"] * len(results) + ["r" if v.type == i32 else "l" for v in values]
        several = llvm.StructType.get_literal([i32] * len(results))
        kind = {0: ir.Type.parse("!llvm.void"), 1: i32}.get(len(results), several)
        out = llvm.inline_asm(
            kind, values, code, ",".join([*constraints, "~{memory}"]), has_side_effects=True
        )
        outs = (
            [out]
            if kind == i32
            else [llvm.extractvalue(i32, out, [i]) for i in range(len(results))]
        )
        return [
            mgpu.FragmentedArray(
                _registers=np.array([utils.bitcast(x, ir.VectorType.get((1,), i32))], object),
                _layout=_EACH.to_mgpu(),
                _is_signed=True,
            )
            for x in outs
        ]

    words = run(*operands)
    return [jax.lax.bitcast_convert_type(x, t) for x, t in zip(words, results, strict=True)]
