"""An engine with quantised weights gives what it would with those weights widened."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import specdec
from benchmarks.shapes import MODELS, random_drafter, random_target
from pallas_kernels import record_choices
from specdec import Layout, SpecdecError, dequantized, make_mesh, quantized
from specdec.drafters.rounded import rounded_drafter
from specdec.engine.options import Options
from specdec.families.keys.json_config import JsonConfig
from specdec.families.registry import FAMILIES, read_target
from specdec.layers.quantization import schemes_in
from specdec.testing import tiny_target
from specdec.train import Example, TrainState, batches, recurrent_loss, train_step
from tests.checkpoints.helpers import assert_same_weights
from tests.helpers import engine_for, greedy, pair, prompts_of, slow_unless
from tests.kernels.backends import pretend_device

PROMPT = prompts_of(9)[0]


def answer(engine):
    return engine.generate([PROMPT], max_new_tokens=8, temperature=0)[0].token_ids


@pytest.mark.parametrize(
    ("name", "tp"),
    slow_unless([("llama/dspark", 1)], [("llama/dspark", 1), ("deepseek_v3/mtp", 2)]),
)
def test_both_settings_and_new_weights(name, tp):
    (target, drafter), mesh = pair(name, layers=tp), make_mesh(tp=tp) if tp > 1 else None
    engine = engine_for(target, drafter, quantize="int4", quantize_drafter="fp8", mesh=mesh)
    assert [schemes_in(model) for model in engine._runner.weights.models] == [["int4"], ["fp8"]]
    assert_same_weights(engine.drafter, drafter)
    expected = greedy(dequantized(quantized(target, "int4")), PROMPT, 8)
    assert answer(engine) == expected

    other, _ = pair(name, layers=tp, seed=5)
    engine.update_weights(other)
    assert answer(engine) == greedy(dequantized(engine.target), PROMPT, 8) != expected
    engine.update_weights(quantized(target, "int4"))
    assert answer(engine) == expected
    with pytest.raises(SpecdecError, match="format"):
        engine.update_weights(quantized(target, "nvfp4"))


@pytest.mark.parametrize(
    ("method", "options", "card", "scheme"),
    [
        ("eagle3", {}, "H100", "fp8"),
        ("mtp", {}, "H100", "fp8"),
        ("eagle3", {"quantize_drafter": None}, "H100", None),
        ("eagle3", {"batch_size": 16}, "H100", None),
        ("eagle3", {"implementation": "xla"}, "H100", None),
        ("eagle3", {}, "A100", None),
        ("dflash", {}, "H100", None),
        ("dflash", {"quantize_drafter": "int4"}, "A100", "int4"),
    ],
)
def test_a_drafter_is_rounded_by_default_only_where_that_wins(method, options, card, scheme):
    def check():
        target = random_target(large)
        assert Options(**options).drafter_scheme(random_drafter(method, target), target) == scheme

    large = dataclasses.replace(MODELS["qwen3-8b"], layers=MODELS["qwen3-8b"].layers[:1] * 4)
    with pretend_device(f"NVIDIA {card}"):
        jax.eval_shape(check)


def test_a_small_drafter_is_not_rounded_by_default():
    target, drafter = pair("llama/eagle3")
    target = jax.tree.map(lambda x: x.astype(jnp.bfloat16), target)
    with pretend_device():
        assert Options().drafter_scheme(drafter, target) is None


@pytest.mark.slow
def test_a_handoff_passes_between_quantised_and_widened_weights():
    target = quantized(tiny_target(layers=1), "mxfp4")
    sent = engine_for(target, None).prefill(PROMPT, max_new_tokens=8, temperature=0)
    result = engine_for(dequantized(target), None).submit(sent).result()
    assert result.token_ids == greedy(dequantized(target), PROMPT, 8)


def test_a_rounded_drafter_copies_the_head_unless_that_is_small_already():
    target, drafter = pair("llama/eagle")
    tree = rounded_drafter(specdec.Tree(drafter, 2, 6), target, "fp8").inner
    assert drafter.lm_head is None
    assert tree.head(target).element == "e4m3"
    np.testing.assert_allclose(tree.head(target).dequantize(), target.head, rtol=0.07, atol=1e-5)
    assert rounded_drafter(drafter, quantized(target, "fp8"), "fp8").lm_head is None


@pytest.mark.slow
def test_training_and_export_see_the_widened_weights(tmp_path):
    target = quantized(tiny_target(layers=1), "nvfp4")
    examples = [Example.of(PROMPT[:3], PROMPT[3:])]
    recipe = specdec.train.Recipe(draft_vocab=20, taps=(0, 1))
    drafter = quantized(specdec.train.new_drafter(target, examples, recipe), "fp8")
    batch = next(batches(examples, batch_size=1, length=12, anchors=2))
    rule = {"loss": partial(recurrent_loss, steps=1), "optimizer": optax.sgd(0.1)}
    first, results = TrainState.create(drafter, rule["optimizer"]), []
    for index, model in enumerate((target, dequantized(target))):
        trained = train_step(first, model, batch, **rule)[0].drafter
        folder = specdec.save_drafter(trained, model, tmp_path / str(index))
        results.append(specdec.load_drafter(folder, model)[0])
    assert not np.allclose(results[0].fc.weight[...], first.drafter.fc.weight[...])
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), *results)


def abstract(family, scheme, dtype, **keys):
    keys |= {"model_type": family, "vocab_size": 512, "hidden_size": 512, "intermediate_size": 512}
    keys |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 64}
    config = read_target(JsonConfig(keys), tied=False, eos_ids=())
    build = partial(FAMILIES[family].build, config, dtype=dtype)
    return jax.eval_shape(lambda: quantized(build(rngs=nnx.Rngs(0)), scheme))


def start(target, **layout):
    options = {"greedy_only": True, "layout": Layout(page_size=64, **layout)}
    return jax.eval_shape(lambda x: specdec.init(x, specdec.Plain(), [[1]], **options), target)


MLA = {"kv_lora_rank": 512, "q_lora_rank": 512, "first_k_dense_replace": 9}
MLA |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}


@pytest.mark.parametrize("family", slow_unless(["llama"], ["llama", "deepseek_v3"]))
def test_xla_widens_inside_the_decode_loop_a_few_matrices_at_a_time(family):
    target = abstract(family, "int4", jnp.float32, num_hidden_layers=3, **MLA)
    decode = jax.jit(specdec.decode, static_argnums=3, donate_argnums=2)
    memory = decode.lower(target, specdec.Plain(), start(target), 4).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * (4 * 512 * 512)  # of twenty-two or more


@pytest.mark.parametrize("scheme", slow_unless(["nvfp4"], ["fp8_block", "nvfp4"]))
def test_on_hopper_every_product_reaches_a_kernel_unless_xla_is_asked_for(scheme):
    experts = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    target = abstract("qwen3_moe", scheme, jnp.bfloat16, num_hidden_layers=1, **experts)

    def traced(state):
        with pretend_device(), record_choices() as choices:
            program = jax.jit(specdec.step).trace(target, specdec.Plain(), state)
        products = ("thin_matmul", "thin_experts", "grouped_matmul")
        return program, {(name, choice.name) for name, choice in choices if name in products}

    assert {name for _, name in traced(start(target, implementation="xla"))[1]} == {"xla"}
    program, chosen = traced(start(target))
    assert chosen == {("thin_matmul", "mosaic_gpu"), ("thin_experts", "mosaic_gpu")}
    with pretend_device():
        assert "optimization_barrier" not in program.lower(lowering_platforms=("cuda",)).as_text()
