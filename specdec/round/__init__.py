"""The round, and the prefill that comes before it. Read `step.py` first."""
