"""A kernel as a self-contained shared library: building one, and calling one from Python."""
