"""`tilery.math`: arithmetic on Python ints."""

__all__ = ["cdiv", "next_power_of_2"]


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def next_power_of_2(x: int) -> int:
    """The smallest power of two that is at least `x`."""
    return 1 << max(int(x) - 1, 0).bit_length()
