"""Kernels of index notation: what they are compiled for, and how a call binds its operands."""
