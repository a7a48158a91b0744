"""The errors that bad input raises, before anything is compiled."""


class SpecdecError(ValueError):
    """Input that specdec cannot use; the message names the cause."""


class CheckpointError(SpecdecError):
    """A target or drafter checkpoint that is missing, damaged or unsupported."""
