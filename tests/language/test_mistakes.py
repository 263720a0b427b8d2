"""Each mistake in a kernel is a CompileError with the user's line, its text and a fix."""

import re
import runpy
import textwrap

import pytest

import tilery
import tilery.language as T

PRELUDE = """\
import collections
import math
import numpy as np
import tilery
import tilery.language as T
n = T.dynamic("n")
log, tally, calls = [], collections.Counter(), 0

@T.macro
def bump(x: T.Ref):
    x += 1
    return x

def pick(a, b):
    return a if a > b else b

"""
KERNEL = """\
@T.prim_func
def kernel(A: T.Tensor((n, 64)), P: T.Tensor((8,), "int32"), k: T.int32):
    with T.Kernel(4) as bx:
        S = T.alloc_shared((16, 32), "float16")
        F = T.alloc_fragment((16, 16), "float32")
        L = T.alloc_local((16,), "float32")
"""

# The body of a kernel, where "#!" marks the line to be blamed, and what the error says.
IN_A_KERNEL = [
    ("T.cpy(A[0, 0], S)", r"T\.cpy does not exist.*did you mean T\.copy\?"),
    ("T.any_of(T.alloc_shared(4, T.int8x4))", r"T\.any_of of vectors is not supported"),
    ("T.if_then_else(A[0, 0] > 0, T.atomic_or(T.alloc_shared(1, T.int32), 1, None, True), 0)", "an atomic"),
    ("if T.float32x2(k, 1) > 0: pass", r"boolx2 is not one condition.*T\.extract_lane"),
    ("T.rng_init(T.int32x2(k, 1))", r"seed must be one integer.*T\.extract_lane"),
    ("T.match_any_sync(T.int32x4(k))", "compares up to 64 bits"),
    ("T.where(True, 1, 2)", r"did you mean T\.if_then_else\?"),
    ("T.alloc_fragement((4,), 'int32')", r"did you mean T\.alloc_fragment\?"),
    ("for i in T.pipelined(4): pass", r"did you mean T\.Pipelined\?"),
    ("T.shfl_xor(k, 1, width=12)", r"width of T\.shfl_xor cannot be 12.*power of two"),
    ("for i in T.Parallel(4): P[i] = T.ballot(i)", r"T\.ballot works across threads"),
    ("T.warp_reduce_bitor(L[0])", "takes integers, not float32"),
    ("T.tvm_thread_allreduce(1, k, True, L[0], bx)", "has no operation.*comm_reducer"),
    ("T.atomic_load(P[0], 'release')", r"'release' is not a memory order for T\.atomic_load"),
    ("T.atomic_or(A[0, 0], 1)", "takes integers, not float32"),
    ("T.reducer_update(F[0, 0], 1)", r"takes a reducer.*T\.alloc_reducer"),
    ("T.dp4a(P[0], P[4], P[0])", "cannot take int32, int32, int32"),
    ("T.transpose(S, F)", r"does not fit.*shape \(32, 16\)"),
    ("T.alloc_tmem((4, 4), 'float32')", r"T\.alloc_tmem is not supported"),
    ("T.annotate_layout({A: T.Layout(A.shape, lambda i, j: (j, 0))})", "a place of its own"),
    ("T.sync_threads(1, 48)", "thread count of T.sync_threads cannot be 48.*multiple of 32"),
    ("T.alloc_shared((4,), T.float6_e2m3fn)", "'float6_e2m3fn' is not a supported dtype"),
    ("T.alloc_shared((4,), 'tfloat32x2')", "vector dtype tfloat32x2 is not supported"),
    ("T.alloc_shared((4,), 'flaot32')", "did you mean 'float32'"),
    ("T.alloc_shared((4,))", r"missing a required argument: 'dtype'.*T\.alloc_shared\(shape, dtype"),
    ("T.copy(A[0, 0], S, stages=2)", "unexpected keyword argument 'stages'"),
    ("T.exp()", r"T\.exp: missing a required argument"),
    ("T.max(k)", r"T\.max: missing a required argument"),
    ("T.alloc_shared((n, 4), 'int32')", "must be known at compile time, but holds the run-time int32 n"),
    ("T.alloc_shared((8 / 2,), 'int32')", "must be an integer, but is the float 4.0.*//"),
    ("T.alloc_shared((-1,), 'int32')", "negative size"),
    ("T.alloc_global((4,), 'int32')", "cannot be inside T.Kernel"),
    ("T.alloc_var('int32', 1, 2)", "two initial values"),
    ("A[0] = 1", "has 2 axes, but is given 1 index"),
    ("A[0, 0.5] = 1", "an index of A must be an integer"),
    ("A[0, A[0, 0]] = 1", "an index of A must be an integer, but is a float32 element of A"),
    ("A[0, 0] = 'one'", "a value stored to A must be a number"),
    ("A[0, 0] = S", r"must be a number, but is the buffer S of shape \(16, 32\)"),
    ("A[0, 0] = np.ones(3)[:2]", "pass the array as a parameter"),
    ("A += 1", "the buffer A .* is not a number.*T.Parallel"),
    ("T.exp(F)", "an argument of T.exp must be a number.*T.Parallel"),
    ("A[0, 0] = k / 2", "/ is ambiguous on run-time integers"),
    ("A[0, 0] = A[0, 0] // 2", "// takes integers"),
    ("A[0, 0] = A[0, 0] & 1", "& takes integers"),
    ("P[0] = k ** k", "integer power needs a constant exponent"),
    ("P[0] = k + 2**70", "does not fit in 64 bits"),
    ("A[0, 0] = math.sqrt(k)", "T.sqrt, not math.sqrt"),
    ("P[0] = k[0]", "cannot be indexed"),
    ("a, b = k", "is not a sequence"),
    ("P[0] = T.cast('int32', k)", "takes the value first"),
    ("P[0] = T.reinterpret(S[0, 0], 'int32')", "needs equal widths"),
    ("P[0] = T.infinity('int32')", "int32 has no infinity"),
    ("P[0] = undefined", "NameError.*undefined"),
    ("P[0] = A.size", "AttributeError.*size"),
    ("P[0] = [1, 2][5]", "IndexError"),
    ("for i in range(2):\n    P[i] = [1, 2][i]  #!", "cannot index a Python list"),
    ("for i in k: pass", "is not a sequence.*T.serial"),
    ("for i in 4: pass", "cannot run over the int 4"),
    ("for row in S: pass", "cannot be iterated"),
    ("for i in T.Parallel(4, 4):\n    P[i] = 0  #!", "has 1 axis, but is given 2 indices"),
    ("for i, j in T.Parallel(4): pass", "1 extent, but its indices are given 2 names"),
    ("for i in T.Parallel(): pass", "at least one extent"),
    ("for i in T.serial(0, 4, 0): pass", "step of T.serial is 0"),
    ("for i in T.serial(2.5): pass", "stop of T.serial must be an integer"),
    ("x = [i for i in T.serial(4)]", "cannot iterate over T.serial here"),
    ("with T.Parallel(4) as i: pass", "is a loop, not a block"),
    ("with T.Kernel(1): pass", "cannot nest"),
    ("for i in T.Parallel(4):\n    break  #!", "cannot leave a T.Parallel"),
    ("for i in [0, 1]:\n    if k: break  #!", "unrolled while tracing"),
    ("T.loop_break()", "outside any loop"),
    ("for i in range(4): pass\nelse: pass", "cannot have an `else`"),
    ("while True: pass", "true at compile time"),
    ("i = 0\nwhile i < k:  #!\n    i += 1", "never sees.*T.alloc_var"),
    ("if k:\n    return  #!", "`return` cannot be inside a run-time"),
    (
        "c = 0\nfor i in range(4):\n    c = c + 1\nP[0] = c  #!",
        "c is bound inside a run-time loop.*alloc_var",
    ),
    (
        "s = [0]\nfor i in range(4):\n    s[0] += 1\nP[0] = s[-1]  #!",
        "item 0 of a Python list.*loop.*alloc_var",
    ),
    ("s = {'x': 1}\nif k:\n    s['x'] = 2\nelse:\n    P[0] = s['x']  #!", "item 'x'.*run-time branch"),
    ("class s: x = 1\nif k:\n    s.x = 2\nP[0] = s.x  #!", "attribute x.*run-time branch"),
    (
        "c = 0\n@T.macro\ndef count():\n    nonlocal c\n    c += 1\n"
        "for i in range(4):\n    count()\nP[0] = c  #!",
        "c is assigned inside a run-time loop",
    ),
    ("P[0] = {0: 5}.get(k, 1)", "cannot be a key of a Python dict"),
    ("if (k > 0) is True: pass", "`is` compares Python objects"),
    ("flag = T.alloc_local(1, 'int32')\nif flag: pass  #!", "is not a condition"),
    ("P[0] = not P[0:2]", "is not a condition"),
    ("P[0] = T.if_then_else(k, T.atomic_add(P[1], 1, return_prev=True) + 1, 0)", "even if not chosen"),
    ("if P == 0: pass", "is not a number"),
    ("v = P[0]\nif v > 5:\n    v = 5\nP[1] = v  #!", "v is bound inside a run-time branch.*T.alloc_var"),
    ("if k:\n    c = 1\nelse:\n    c = 2\nP[0] = c  #!", "bound inside a run-time branch"),
    ("if k:\n    c = 1\nif k > 1:\n    c = 2\nP[0] = c  #!", "bound inside a run-time branch"),
    ("if k:\n    c = 1\nelse:\n    P[0] = c  #!", "only in the other arm"),
    ("for i in range(4): pass\nP[0] = i  #!", "i is bound inside a run-time loop"),
    ("c = 0\ndef f(): return c + 1  #!\nif k:\n    c = 1\nP[0] = f()", "bound inside a run-time branch"),
    ("xs = {}\nfor i in range(4): xs.update(a=i)\nP[0] = xs['a']  #!", "i is used outside the"),
    ("xs = {}\nif k: xs.update(a=P[1])\nP[0] = xs['a']  #!", "a value of P is used outside the"),
    (
        "xs = []\nfor i in range(4): xs.append(1)\nP[0] = len(xs)  #!",
        "list in xs is changed inside a run-time loop",
    ),
    ("xs = [1]\nif k: xs += [2]\nP[0] = xs[-1]  #!", "list in xs .*outside that branch.*T.alloc_var"),
    ("xs = [1]\nif k: xs[0] = 2\nP[0] = sum(xs)  #!", "list in xs is changed"),
    ("xs = [1, 2]\nif k: del xs[0]\nP[0] = xs[0]  #!", "list in xs is changed"),
    ("xs = []\nif k: xs.append(1)\nelse: xs.append(2)\nP[0] = xs[0]  #!", "list in xs is changed"),
    ("xs = [[], []]\nif k: xs[1].append(1)\nP[0] = sum(map(len, xs))  #!", "list in xs is changed"),
    ("xs = [2, 1]\ndef f(x): x.sort()\nif k: f(xs)\nP[0] = xs[0]  #!", "list in xs is changed"),
    ("xs = [1, 2]\nfor i in range(2):\n    P[i] = xs.pop()  #!", "every iteration would read the same"),
    ("xs = {}\nif k: xs['a'] = 1\nP[0] = xs.get('a', 0)  #!", "dict in xs is changed"),
    ("xs = set()\nwhile P[0]: xs.add(1)\nP[0] = 1 in xs  #!", "set in xs is changed"),
    ("for i in T.Parallel(4): log.append(1)\nP[0] = len(log)  #!", "list in log is changed"),
    ("for i in range(4): tally['a'] += 1\nP[0] = tally['a']  #!", "Counter in tally is changed"),
    (
        "class C:\n    n = 0\n    def bump(self): self.n += 1\n"
        "c = C()\nc.bump()\nif k: c.bump()\nP[0] = c.n  #!",
        "the Python C in c is changed",
    ),
    (
        "global calls\nfor i in range(4): calls += 1\nP[0] = calls  #!",
        "calls is assigned inside a run-time loop",
    ),
    ("if k: X = T.alloc_local(1, 'int32')\nX[0] = 1  #!", "X is used outside the"),
    ("P[0] = bump(P[1]) if k else 0", "macro bump cannot be part of a run-time conditional"),
    ("P[0] = k and T.atomic_add(P[1], 1, return_prev=True)", "cannot be part of a run-time conditional"),
    ("bump(k)", "is a T.Ref, so it needs something to assign to"),
    ("bump()", "the macro bump: missing a required argument"),
    ("T.copy(A, S)", "two whole buffers must have equal shapes"),
    ("T.copy(A[0:32, 0:16], S)", "does not fit in the destination.*transpose"),
    ("T.copy(A[0, 0:32], S)", "neither broadcasts nor reshapes"),
    ("T.copy(P[0], S)", "has only 1 axis"),
    ("T.copy(A[0:32:2, 0:32], S)", "cannot have a step"),
    ("T.copy(k, S)", "the source of T.copy must be a buffer"),
    ("T.fill(S, F)", "the value of T.fill must be a number"),
    ("T.gemm(S, S, F)", "S has K=32 and S has K=16"),
    ("T.gemm(S, S, F, transpose_A=True)", r"has shape \(32, 32\), but F has \(16, 16\)"),
    ("T.gemm(A[0:16, 0:16], F, F)", "must be on chip"),
    ("T.gemm(L, F, F)", "operand A of T.gemm must be a matrix"),
    ("T.gemm(S[0:k, :], S, F)", "run-time extents"),
    ("T.gemm(S, S, F, transpose_B=k)", "transpose_B must be True or False"),
    ("I = T.alloc_fragment((16, 16), 'int32')\nT.gemm(F, F, I)  #!", "cannot accumulate float32"),
    ("for i in T.Parallel(4):\n    T.gemm(F, F, F)  #!", "cannot be inside T.Parallel"),
    ("for i in T.Parallel(4):\n    T.alloc_shared(4, 'int32')  #!", "cannot be inside T.Parallel"),
    ("T.reduce_sum(S, F[0, :], dim=0)", r"gives shape \(32,\), but F has shape \(1, 16\)"),
    ("T.reduce_max(S, F[0, :], dim=2)", "dim from -2 to 1"),
    ("T.reduce_sum(F, L)", "cannot mix a per-thread buffer"),
    ("T.reduce_bitor(S, F[0, :])", "takes integers"),
    ("T.reduce(S, F[0, :], 'mean', 1, True)", "not a kind of reduction"),
    ("T.cumsum(S, F)", "keeps the shape"),
    ("T.atomic_add(P[0], 1, memory_order='strong')", "not a memory order"),
    ("T.atomic_add(A[0, 0], S, return_prev=True)", "no previous value"),
    ("T.reshape(S, (3, 3))", "differs in size from the buffer S"),
    ("T.Tensor((9,), 'int32', P.data)", "is larger than the buffer P"),
    ("T.Tensor((4,), 'int32')[0] = 1", "has no memory of its own"),
    ("T.im2col(A, S, 0, 0, 3, 1, 1, 1)", "needs an NHWC tensor"),
    ("T.get_thread_binding(3)", "no dimension 3"),
    ("T.thread_binding(0, 64, thread='threadIdx.x')", "runs from 0 to 128"),
    ("T.const('M')", "only in an eager"),
    ("P[0] = T.dynamic('m')", "the size m cannot be read from the arguments"),
]

WHOLE_FILES = [
    ("@T.prim_func\ndef f(\n    A,  #!\n): pass", "the parameter A has no annotation"),
    ("@T.prim_func\ndef f(A: T.Tensor): pass  #!", "annotated with T.Tensor, so its shape"),
    ("@T.prim_func\ndef f(*A): pass  #!", r"cannot take `\*A`"),
    ("@T.prim_func\ndef f(A: T.Tensor()): pass  #!", "T.Tensor: missing a required argument: 'shape'"),
    ("@T.prim_func\ndef f(A: T.Tensor(4, 4)): pass  #!", "4 is not a dtype"),
    ("@T.prim_func\ndef f(A: 'T.Tensor((m,))'): pass  #!", "NameError.*'m'"),
    ("@T.prim_func\ndef f(A: T.StridedTensor((4, 4), (1,))): pass  #!", "2 sizes but 1 strides"),
    ("@T.prim_func\ndef f(A: T.Tensor((n, T.dynamic('n', 'int64')))): pass  #!", "both int32 and int64"),
    ("@T.prim_func  #!\ndef f(): yield", "is a generator"),
    ("T.prim_func(3)", "takes a function"),
    ("T.alloc_shared(4, 'int32')", "T.alloc_shared is used outside a kernel"),
    ("bump(1)", "the macro bump is used outside a kernel"),
    ("@T.prim_func\ndef f(k: T.int32):\n    T.get_thread_binding()  #!", "outside T.Kernel"),
    ("@T.prim_func\ndef f():\n    with T.Kernel(1, 1, 1, 1): pass  #!", "at most 3 extents"),
    ("@T.prim_func\ndef f():\n    with T.Kernel(2) as (x, y): pass  #!", "1 extent, but its indices"),
    ("@T.prim_func\ndef f():\n    with T.Kernel(1, threads=0): pass  #!", "not a block's size"),
    ("@T.prim_func\ndef f(k: T.int32):\n    with T.Kernel(1, threads=k): pass  #!", "known at compile time"),
    ("@T.prim_func\ndef f():\n    for b in T.Kernel(1): pass  #!", "a block, not a loop"),
    (
        "@T.prim_func\ndef f(A: T.Tensor(4)):\n    A[0] = 1  #!\n    with T.Kernel(1): pass",
        "outside T.Kernel",
    ),
    (
        "@T.prim_func\ndef f():\n    S = T.alloc_shared(4, 'int32')  #!\n    with T.Kernel(1): pass",
        "S is on chip, but is allocated outside T.Kernel",
    ),
    (
        "@T.prim_func\ndef f(A: T.Tensor(4)):\n    with T.Kernel(1): x = A[0]\n"
        "    with T.Kernel(1): A[1] = x  #!",
        "x is used outside the kernel",
    ),
    ("@T.macro\ndef m(x): return m(x)  #!\n@T.prim_func\ndef f(): m(1)", "recursion must end"),
    ("@T.macro\ndef m(A): A[0, 0] = 1  #!\n@T.prim_func\ndef f(A: T.Tensor(4)): m(A)", "has 1 axis"),
    (
        "def g(x): return 1 if x else 2  #!\n@T.prim_func\ndef f(k: T.int32): g(k)",
        "decorate it with @T.macro",
    ),
    (
        "@tilery.jit\ndef f(A):\n    A: T.Tensor(4)\n    return A  #!\nf.get_tir()",
        "only tensors made by T.empty",
    ),
    (
        "@tilery.jit\ndef f():\n    B = T.empty(4)  #!\nf.get_tir()",
        "B is made by T.empty, but is not returned",
    ),
    ("@tilery.jit\ndef f():\n    B = T.empty(4)\n    return B, B  #!\nf.get_tir()", "returned twice"),
    ("@tilery.jit\ndef f():\n    B = T.empty(n)  #!\n    return B\nf.get_tir()", "size n cannot be read"),
    (
        "@tilery.jit\ndef f(P):\n    P: T.Tensor(1, 'int32')\n    return T.empty(P[0])  #!\nf.get_tir()",
        "cannot depend on the contents of P",
    ),
    (
        "@tilery.jit\ndef f(A):\n    M = T.const('M')  #!\n    A: T.Tensor(M * 2)\nf(np.ones(4, 'f'))",
        "M is not, by itself, a size or a stride",
    ),
    (
        "@tilery.jit\ndef f(A):\n    s = A.shape  #!\n    A: T.Tensor(s)\nf(np.ones(4, 'f'))",
        "ahead of its annotation",
    ),
    ("@tilery.jit  #!\ndef f(m):\n    @T.prim_func\n    def g(): pass\nf(1)", "must return a @T.prim_func"),
]


def check(path, text, message):
    path.write_text(PRELUDE + text + "\n")
    with pytest.raises(tilery.CompileError) as caught:
        runpy.run_path(str(path))
    lines = path.read_text().splitlines()
    line = next(number for number, each in enumerate(lines, 1) if "#!" in each)
    assert re.search(message, str(caught.value), re.DOTALL), caught.value
    assert str(caught.value).startswith(f"{path}:{line}: ")
    assert f"\n    {lines[line - 1].strip()}\nhint: " in str(caught.value)


def marked(text):
    first, newline, rest = text.partition("\n")
    return text if "#!" in text else f"{first}  #!{newline}{rest}"


@pytest.mark.parametrize("body, message", IN_A_KERNEL, ids=[body for body, _ in IN_A_KERNEL])
def test_a_mistake_in_a_kernel_is_located_and_explained(tmp_path, body, message):
    check(tmp_path / "user.py", KERNEL + textwrap.indent(marked(body), " " * 8), message)


@pytest.mark.parametrize("text, message", WHOLE_FILES, ids=[message for _, message in WHOLE_FILES])
def test_a_mistake_around_a_kernel_is_located_and_explained(tmp_path, text, message):
    check(tmp_path / "user.py", marked(text), message)


def test_an_unknown_name_is_also_an_attribute_error():
    assert not hasattr(T, "cpy")
    assert not hasattr(T, "alloc_tmem")
    assert getattr(T, "__wrapped__", None) is None


def test_an_unsupported_dtype_can_be_named():
    assert T.float16 not in (T.float8_e4m3, T.float8_e5m2fnuz, T.tfloat32, T.float4_e2m1fn, T.float32x2)


def test_the_users_own_exceptions_pass_unchanged():
    def program(size):
        @T.prim_func
        def kernel():
            assert size > 0, f"size is {size}"
            if size > 8:
                raise ValueError("too large")

    with pytest.raises(AssertionError, match="size is 0"):
        program(0)
    with pytest.raises(ValueError, match=r"^too large$"):
        program(9)
    with pytest.raises(tilery.CompileError, match="outside a kernel"):
        T.alloc_var("int32")  # No failed trace is still open.
