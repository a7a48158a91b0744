import jax
import jax.numpy as jnp
import pytest

from specdec.layers.linear import project


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("rows", [1, 4, 6])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_cpu_multiplies_a_few_rows_without_a_copy_of_the_weight(rows, dtype):
    with jax.default_device(jax.devices("cpu")[0]):
        x, weight = jnp.ones((rows, 1024), dtype), jnp.ones((512, 1024), dtype)
        program = jax.jit(project).lower(x, weight).compile()
    assert program.memory_analysis().temp_size_in_bytes < weight.nbytes / 4
    assert (program(x, weight) == 1024).all()
