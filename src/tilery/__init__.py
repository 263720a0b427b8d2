"""Tilery: a tensor kernel compiler in pure Python."""
