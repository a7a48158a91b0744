"""The graph baseline: a decoding step built as vLLM builds one, without its scheduler.

QKV and gate-up weights are fused, `torch.compile` has all that lies between two attention calls,
FlashInfer has those, and the whole step is one CUDA graph.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PAGE_SIZE = 16

type Attend = Callable[[Tensor, Tensor], Tensor]
"""From queries `[batch, heads, width]` and a cache `[batch, tokens, 2, kv_heads, width]`."""


class Layer(NamedTuple):
    before: Tensor
    qkv: Tensor
    qk_norms: tuple[Tensor, ...]
    out: Tensor
    between: Tensor
    gate_up: Tensor
    down: Tensor


class Step:
    """A Llama or a Qwen3 from its weights by name, with `context` tokens of noise in its cache."""

    def __init__(
        self, weights: Mapping[str, Any], attention: Any, eps: float, batch: int, context: int
    ):
        named = {name: torch.from_dlpack(x) for name, x in weights.items()}
        self.embedding, self.head = named["embed_tokens.weight"], named["lm_head.weight"]
        self.norm, self.eps, self.context = named["norm.weight"], eps, context
        self.heads = attention.heads, attention.kv_heads, attention.kv_heads
        depth = sum(name.endswith("o_proj.weight") for name in named)
        self.layers = [_layer(named, f"layers.{index}.") for index in range(depth)]
        length, width = (context // PAGE_SIZE + 1) * PAGE_SIZE, attention.head_dim
        shape = batch, length, 2, attention.kv_heads, width
        self.caches = [self.head.new_empty(shape).normal_() for _ in self.layers]
        angles = context * attention.rope.theta ** (-torch.arange(0, width, 2) / width)
        self.cos, self.sin = (x.to(self.head.device) for x in (angles.cos(), angles.sin()))

    def __call__(self, tokens: Tensor, attend: Attend, compiled: Callable = lambda f: f) -> Tensor:
        """The logits of the tokens that follow the context."""
        x, (q, entries) = compiled(self._first)(tokens)
        for layer, cache, after in zip(
            self.layers, self.caches, [*self.layers[1:], None], strict=True
        ):
            cache[:, self.context] = entries
            if after is not None:
                x, (q, entries) = compiled(self._middle)(x, attend(q, cache), layer, after)
        return compiled(self._last)(x, attend(q, cache), layer)

    def _first(self, tokens: Tensor) -> Any:
        return (x := self.embedding[tokens]), self._inputs(x, self.layers[0])

    def _middle(self, x: Tensor, attended: Tensor, layer: Layer, after: Layer) -> Any:
        return (x := self._outputs(x, attended, layer)), self._inputs(x, after)

    def _last(self, x: Tensor, attended: Tensor, layer: Layer) -> Tensor:
        return F.linear(self._normed(self._outputs(x, attended, layer), self.norm), self.head)

    def _inputs(self, x: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
        joined = F.linear(self._normed(x, layer.before), layer.qkv)
        q, k, v = joined.unflatten(1, (sum(self.heads), -1)).split(self.heads, dim=1)
        if layer.qk_norms:
            q, k = self._normed(q, layer.qk_norms[0]), self._normed(k, layer.qk_norms[1])
        return self._rotated(q), torch.stack([self._rotated(k), v], dim=1)

    def _outputs(self, x: Tensor, attended: Tensor, layer: Layer) -> Tensor:
        x = x + F.linear(attended.flatten(1), layer.out)
        gate, up = F.linear(self._normed(x, layer.between), layer.gate_up).chunk(2, dim=1)
        return x + F.linear(F.silu(gate) * up, layer.down)

    def _normed(self, x: Tensor, gains: Tensor) -> Tensor:
        return F.rms_norm(x, gains.shape, gains, self.eps)

    def _rotated(self, x: Tensor) -> Tensor:
        a, b = x.float().chunk(2, dim=-1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1).to(x.dtype)

    def plain_attention(self, q: Tensor, cache: Tensor) -> Tensor:
        k, v = cache[:, : self.context + 1].permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]


def _layer(named: Mapping[str, Tensor], prefix: str) -> Layer:
    def joined(*names: str) -> Tensor:
        return torch.cat([named[f"{prefix}{name}.weight"] for name in names])

    norms = (f"self_attn.{name}_norm" for name in "qk")
    return Layer(
        joined("input_layernorm"),
        joined(*(f"self_attn.{name}_proj" for name in "qkv")),
        tuple(joined(name) for name in norms if f"{prefix}{name}.weight" in named),
        joined("self_attn.o_proj"),
        joined("post_attention_layernorm"),
        joined("mlp.gate_proj", "mlp.up_proj"),
        joined("mlp.down_proj"),
    )


def _flashinfer(step: Step) -> Attend:
    import flashinfer

    batch, length, _, kv_heads, width = step.caches[0].shape
    pages, counting = length // PAGE_SIZE, torch.arange(batch + 1, device="cuda").int()
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
    # This back end packs a group's heads into one tile and splits long requests.
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
    table = torch.arange(batch * pages, device="cuda").int()
    last_page = torch.full_like(counting[1:], step.context % PAGE_SIZE + 1)
    types = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16}
    sizes = step.heads[0], kv_heads, width, PAGE_SIZE
    wrapper.plan(counting, counting * pages, table, last_page, *sizes, causal=True, **types)
    return lambda q, cache: wrapper.run(q, cache.view(-1, PAGE_SIZE, *cache.shape[2:]).unbind(2))


@torch.no_grad()
def graph(step: Step, steps: int) -> Callable[[], Any]:
    """Captures a greedy step, checks it against eager torch, and returns what runs `steps`."""
    attend, first = _flashinfer(step), torch.arange(len(step.caches[0]), device="cuda")
    tokens, captured = first.clone(), torch.cuda.CUDAGraph()
    step(tokens, attend, torch.compile)
    with torch.cuda.graph(captured):
        logits = step(tokens, attend, torch.compile)
        tokens.copy_(logits.argmax(dim=1))
    captured.replay()
    expected = step(first, step.plain_attention).float()
    assert (logits - expected).norm() < 0.03 * expected.norm(), "the baseline's logits are wrong"
    assert tokens.equal(first + 1), "the baseline does not predict the next id"

    def replay() -> Any:
        for _ in range(steps):
            captured.replay()
        torch.cuda.synchronize()
        return attend, logits  # The graph holds only their addresses.

    return replay
