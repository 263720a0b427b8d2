"""Storage formats: a kind of level for each mode of a tensor, and the order of the modes.

Level `k` stores mode `order[k]`. The root is one position, and each level turns the positions of the
level above into its own. `values` has one entry for each position of the last level.

- A dense level (`d`) has no arrays: child = parent * size + coordinate.
- A compressed level (`s`, `u`) has `pos`, with one entry more than the level above has positions, and
  `crd`. The children of a parent are the positions `pos[parent]` up to `pos[parent + 1]`.
- A singleton level (`c`, `q`) has only `crd`, and shares its positions with the level above.

A compressed level and the singletons that follow it form a *group*. The layout is canonical: under each
parent, a group has exactly one position for each distinct tuple of its coordinates, in ascending order.
So a coordinate repeats only where a singleton follows. A `u` that no singleton follows is laid out as `s`,
and a last `c` as `q`. Every position of a dense level is a stored entry.

"bsr:RxC" is "ds" over blocks, and each position holds R x C values in row-major order.
"""

from tilery.formats.format import Format, FormatLike

__all__ = ["Format", "FormatLike"]
