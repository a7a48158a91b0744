"""The Hopper kernel that thin and grouped matmuls share: weights stream past a few rows."""
