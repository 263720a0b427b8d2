"""Where quantised weights lie, in the layout that `QuantizedWeight` describes."""

import tilery.language as T

PANEL = 32


def first_bit(position, bits):
    """Of a word's weight. Four neighbours lie alike in the word's four bytes, so one mask takes them all."""
    return position % 4 * 8 + position // 4 * bits


def scale_and_offset(word):
    return T.reinterpret(word & -0x10000, T.float32), T.reinterpret(word << 16, T.float32)
