"""A request's rounds as the device reported them.

They become objects only when asked for. A full batch runs tens of thousands a second, and so many
objects would bring on garbage collections that leave the device idle for half a second each.
"""

import numpy as np
from jaxtyping import Float, Int

from specdec.engine.metrics import Round


class Log:
    def __init__(self) -> None:
        self._calls: list[tuple[int, np.ndarray, np.ndarray | None]] = []

    def add(
        self,
        emitted: int,
        counts: Int[np.ndarray, "rounds 3+drafts"],
        draft_logits: Float[np.ndarray, "rounds drafts columns"] | None,
    ) -> None:
        """Notes a call after `emitted` tokens. A row is `added, accepted, fell_back, *drafted`."""
        logits = None if draft_logits is None else draft_logits.copy()
        self._calls.append((emitted, counts.copy(), logits))

    def rounds(self, tokens: int) -> list[Round]:
        """Those that made the first `tokens` of output: a stop string can cut a round short."""
        rounds = []
        for emitted, counts, logits in self._calls:
            for index, (reported, accepted, fell_back, *drafted) in enumerate(counts.tolist()):
                if added := min(reported, tokens - emitted):
                    verified = [token for token in drafted if token >= 0]
                    kept = None if logits is None else logits[index]
                    kept_drafts = min(accepted, added)
                    rounds.append(Round(emitted, verified, kept_drafts, added, kept, fell_back > 0))
                    emitted += added
        return rounds
