"""Programs of any length, one for each kind of statement that a user may have many of."""

import tilery

_FRAME = """
@T.prim_func
def long(A: T.Tensor((4096, 64)), B: T.Tensor((4096, 64))):
    with T.Kernel(1, threads=64):
        tx = T.get_thread_binding()
        S, R = T.alloc_shared((64,), "float32"), T.alloc_fragment((64,), "float32")
        T.copy(A[0, :], S)
        T.copy(A[1, :], R)
        total = T.alloc_var("float32")
        for k in list(range({count})):
{body}
        T.copy(R, B[4095, :])
        B[4094, tx] = total + S[tx]
"""
KINDS = {
    "stores": "B[k, tx] = A[k, tx] + 1",
    "names": "x = A[k, tx] * 2\ntotal += x * x",
    "branches": "if A[k, tx] > 0:\n    total += A[k + 1, tx]",
    "loops": "for i in T.Parallel(64):\n    R[i] = R[i] * A[k, i] + 1",
    "exchanges": "S[tx] = S[63 - tx] + k",
    "tiles": "tile = T.alloc_shared((64,), 'float32')\nT.copy(A[k, :], tile)\ntotal += tile[63 - tx]",
    "reductions": "top = T.alloc_fragment((1,), 'float32')\nT.reduce_max(R, top, dim=0)\n"
    "for i in T.Parallel(64):\n    R[i] -= top[0]",
}


def long_program(kind, count):
    body = "\n".join(" " * 12 + line for line in KINDS[kind].splitlines())
    return tilery.from_source(_FRAME.format(count=count, body=body))


def deep_program(depth):
    """Nested loops that threads leave at different times, and in which they pass values to one another."""
    lines = []
    for level in range(depth):
        statements = [
            f"n{level} = T.alloc_var('int32', init=0)",
            f"while n{level} < A[{level}, tx]:",
            f" n{level} += 1",
            " S[tx] = S[63 - tx] + 1",
        ]
        lines += [" " * (12 + level) + statement for statement in statements]
    return tilery.from_source(_FRAME.format(count=1, body="\n".join(lines)))
