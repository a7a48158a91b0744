"""The base of targets and drafters: a module that declares what each of its layers remembers."""

from collections.abc import Mapping, Sequence

from flax import nnx

from specdec.memory.kind import Caches, LayerCache, Memory
from specdec.memory.tokens import Tokens

type LayerSpec = Mapping[str, tuple[int, int]] | Memory
"""The `(heads, width)` of each token's entries by name, a `Window` or a `Recurrent`."""


class Remembering(nnx.Module):
    _declared: tuple[Memory, ...] = ()

    def __init__(self, cache_spec: Sequence[LayerSpec] = ()):
        self._declared = tuple(map(_memory, cache_spec))

    @property
    def cache_spec(self) -> tuple[LayerSpec, ...]:
        """What each cache layer remembers."""
        return tuple(dict(m.entries) if type(m) is Tokens else m for m in self._declared)

    @property
    def memories(self) -> tuple[Memory, ...]:
        return tuple(map(_memory, self.cache_spec))

    def empty_caches(self) -> Caches:
        """For a pass with no pages."""
        return tuple(map(LayerCache, self.memories))


def _memory(spec: LayerSpec) -> Memory:
    return spec if isinstance(spec, Memory) else Tokens.of(spec)
