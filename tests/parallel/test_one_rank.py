"""The benchmark of one rank's share of a round runs, at a tiny size."""

import jax
import pytest

from benchmarks import glm, glm_rank
from specdec.memory import paged

TINY = glm.CONFIG | {
    **{"num_hidden_layers": 2, "first_k_dense_replace": 1, "vocab_size": 2048},
    **{"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 16},
    **{"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "v_head_dim": 8},
    **{"index_n_heads": 16, "index_head_dim": 8, "index_topk": 64},
    **{"n_routed_experts": 16, "moe_intermediate_size": 256},
}


@pytest.mark.slow
def test_the_rank_attends_for_all_heads_to_its_share_of_the_selection(monkeypatch):
    attend, seen = paged.sparse_mla, set()

    def spy(q, pool, table, slots, **options):
        counts = (slots >= 0).sum(axis=2).max()
        jax.debug.callback(lambda count: seen.add((q.shape[2], int(count))), counts)
        return attend(q, pool, table, slots, **options)

    monkeypatch.setattr(paged, "sparse_mla", spy)
    monkeypatch.setattr(glm_rank, "seconds", lambda call: 1.0)
    glm_rank.prepare(TINY, context=1000)()  # which checks that acceptance was as forced
    assert seen == {(16, 64 // 8)}
