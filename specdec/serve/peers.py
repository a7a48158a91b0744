"""Under `jax.distributed` every process must make the same calls, so all get process 0's mail."""

import numpy as np
from jax.experimental import multihost_utils
from pydantic import TypeAdapter

from specdec.serve.worker import Mail

_JSON = TypeAdapter(Mail)
_BLOCK = 1 << 16
"""Mail travels in blocks of this many bytes, so that no length compiles a program."""


def exchange(mail: Mail, stopping: bool) -> tuple[Mail, bool]:
    """Process 0's mail, and whether any process has been asked to stop."""
    data = b"" if mail == Mail() else _JSON.dump_json(mail)
    heads = multihost_utils.process_allgather(np.array([len(data), stopping], np.int32))
    size = int(heads[0, 0])
    blocks = (data[start : start + _BLOCK] for start in range(0, size, _BLOCK))
    received = b"".join(map(_broadcast, blocks))[:size]
    return _JSON.validate_json(received) if size else Mail(), bool(heads[:, 1].any())


def _broadcast(block: bytes) -> bytes:
    words = np.frombuffer(block.ljust(_BLOCK), np.int32)
    return multihost_utils.broadcast_one_to_all(words).astype(np.int32).tobytes()
