"""A kernel as a folder that runs with no compiler, and back."""
