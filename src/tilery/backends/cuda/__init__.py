"""NVIDIA GPUs, and the simulator that runs the same PTX."""
