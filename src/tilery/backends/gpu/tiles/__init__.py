"""Fragments, `Parallel` loops and tile operations, lowered to the code of one thread."""
