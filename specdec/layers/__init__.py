"""The parts of which targets and drafters are built."""
