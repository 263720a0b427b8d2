"""Toolchains and hardware: what this machine has, and how to drive it."""
