"""The tile programs that rules share, or that differ between a CPU and a GPU."""
