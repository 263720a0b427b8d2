"""The runtime library of CPU kernels: its C sources, and how it is built, kept and called."""
