"""Passes that all targets share. Each is a pure function from IR to IR."""
