"""The interpreter: the meaning of a program, computed in NumPy with every check on."""
