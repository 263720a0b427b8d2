"""The language's warps, which are CUDA's on every target."""

WARP_SIZE = 32
NAMED_BARRIERS = 16  # of a block, numbered from 0, which is that of `sync_threads`
_ACROSS_THREADS = frozenset(
    ("warp_index", "warp_xor", "warp_up", "warp_down", "warp_ballot", "warp_match", "block_count")
)


def is_across_threads(value: object) -> bool:
    """Whether it is a call of one of the language's warp or block operations."""
    return getattr(value, "op", None) in _ACROSS_THREADS
