"""What the dense attention kernels share on NVIDIA cards of every generation."""
