"""Tilery against its peers on the CPU. `python -m benchmarks --help` says how to run it."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
