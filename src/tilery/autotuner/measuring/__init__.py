"""Runs and times compiled candidates, here or on another machine. Only kernels and arrays come this far."""
