"""Layouts for `T.annotate_layout`. On on-chip buffers they are hints, and the compiler chooses its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

__all__ = [
    "Fragment",
    "Layout",
    "make_full_bank_swizzled_layout",
    "make_half_bank_swizzled_layout",
    "make_linear_layout",
    "make_mma_swizzle_layout",
    "make_quarter_bank_swizzled_layout",
    "make_swizzled_layout",
    "make_wgmma_swizzled_layout",
]

_IndexMap = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each index of `shape` is stored. None leaves that to the compiler."""

    shape: Sequence[Any]
    forward_fn: _IndexMap | None = None


@dataclass(frozen=True, eq=False)
class Fragment(Layout):
    """Which thread holds each index of `shape`, and in which of its registers."""

    forward_thread_fn: _IndexMap | None = None
    replicate: int = 1
    forward_index_fn: _IndexMap | None = None


def make_linear_layout(buffer: Any) -> Layout:
    return Layout(buffer.shape, lambda *indices: indices)


def make_swizzled_layout(buffer: Any, k_major: bool = True, allow_pad: bool = True) -> Layout:
    """Ask for a layout without bank conflicts."""
    return Layout(buffer.shape)


def make_wgmma_swizzled_layout(buffer: Any, continuity: int | None = None, k_major: bool = True) -> Layout:
    return make_swizzled_layout(buffer, k_major)


def make_mma_swizzle_layout(buffer: Any, is_smooth: bool = False) -> Layout:
    return make_swizzled_layout(buffer)


make_full_bank_swizzled_layout = make_swizzled_layout
make_half_bank_swizzled_layout = make_swizzled_layout
make_quarter_bank_swizzled_layout = make_swizzled_layout
