"""Random functions that the verifier accepts, from all corners of the grammar. They are not meant to run."""

import math
import random
import struct
from dataclasses import replace

from tilery import ir
from tilery.dtypes import DType, bool_, int32, int64, uint64
from tilery.ir import Scope, build
from tilery.ir.intrinsics import INTRINSICS, Result

NAMES = ["i", "i", "i_1", "A", "T", "max", "range", "for", "None", "", "_", "2x", "a b", "λ", "part"]
NAMES += ["\ufb01", "fi", "__tilery__", "__debug__", "a,b", "x\n'\""]
TEXTS = ["", "plain", 'it\'s "quoted"\n\\ \u2028 \ud800 {x}', "'"]
INTEGERS = [DType(name) for name in ["int32"] * 6 + ["int64"] * 3 + ["int8", "uint8", "uint32", "uint64"]]
FLOATS = [DType(name) for name in ("float32", "float32", "float16", "bfloat16", "float64", "float8_e5m2")]
SCALARS = [*INTEGERS[4:], *FLOATS, bool_]
DTYPES = [*SCALARS, *map(DType, ("float32x4", "int32x4", "boolx4"))]
PAYLOAD_NAN = struct.unpack("d", struct.pack("Q", 0x7FFC << 48))[0]
FOLDS = ["add", "add", "max", "min", "max_nan", "min_nan", "bit_and", "bit_or", "bit_xor"]


def random_function(seed):
    return _Generator(seed).function()


class _Generator(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.vars, self.buffers, self.enclosing = [], [], []

    def chance(self, probability):
        return self.random() < probability

    def var(self, ty):
        return ir.Var(self.choice(NAMES), ir.PrimType(ty) if isinstance(ty, DType) else ty)

    # Expressions

    def const(self, dtype):
        if not dtype.is_float:
            return build.const(self.choice([0, 0, 1, 2, 5, 70, -1, -3, 2**31, dtype.min_value]), dtype)
        if self.chance(0.3):
            return ir.Const(self.choice([math.inf, -math.inf, math.nan, -math.nan, PAYLOAD_NAN]), dtype)
        return build.const(self.choice([0.0, -0.0, 2.0, 0.1, -1e-40, dtype.max_value, self.random()]), dtype)

    def size(self, value):
        return ir.Const(value, self.choice([int32] * 7 + [int64]))

    def index(self, depth=1):
        return self.expr(self.choice(INTEGERS), depth)

    def indices(self, buffer, depth=1):
        return tuple(self.index(depth) for _ in buffer.shape)

    def expr(self, dtype, depth=2):
        names = [var for var in self.vars if var.dtype == dtype]
        buffers = [buffer for buffer in self.buffers if buffer.dtype == dtype]
        kind = self.randrange(10) if depth > 0 else self.choice([0, 1, 1])
        depth -= 1
        if kind == 1 and names:
            return self.choice(names)
        if kind == 2 and buffers:
            buffer = self.choice(buffers)
            return ir.BufferLoad(buffer, self.indices(buffer, depth))
        if kind == 3:
            return ir.Cast(self.expr(self.choice(SCALARS).with_lanes(dtype.lanes), depth), dtype)
        if kind == 4:
            condition = self.expr(bool_.with_lanes(self.choice([1, dtype.lanes])), depth)
            return ir.Select(condition, self.expr(dtype, depth), self.expr(dtype, depth))
        if kind == 5 and self.buffers and self.chance(0.3):
            buffer = self.choice(self.buffers)
            address = ir.AddressOf(buffer, self.indices(buffer, depth), self.chance(0.5))
            return ir.Call("load", (self.choice([address, buffer.data]),), dtype)
        if kind == 5 and (sources := [source for source in DTYPES if source.bytes == dtype.bytes]):
            return ir.Call("reinterpret", (self.expr(self.choice(sources), depth),), dtype)
        return self.call(dtype, depth) if kind > 5 else self.const(dtype)

    def call(self, dtype, depth):
        compares = dtype.kind == "bool" and self.chance(0.6)
        source = self.choice(SCALARS).with_lanes(dtype.lanes) if compares else dtype
        result = Result.BOOL if compares else Result.SAME
        ops = [op for op, row in INTRINSICS.items() if row.result is result and source.kind in row.kinds]
        op = self.choice(ops[:8] if self.chance(0.4) else ops)
        return ir.Call(op, tuple(self.expr(source, depth) for _ in range(INTRINSICS[op].arity)), dtype)

    # Memory

    def buffer(self, scope):
        dtype = self.choice(DTYPES if self.chance(0.2) else SCALARS)
        shape = tuple(self.size(self.choice([0, 1, 4, 4, 8])) for _ in range(self.choice([0, 1, 2, 2, 3])))
        strides = None
        if scope is Scope.GLOBAL and self.chance(0.5):
            shape = tuple(self.index() if self.chance(0.5) else extent for extent in shape)
            shape = tuple(self.size(4) if (build.as_int(extent) or 0) < 0 else extent for extent in shape)
            strides = tuple(self.index() for _ in shape) if self.chance(0.3) else None
        element = dtype if self.chance(0.95) else self.choice(DTYPES)
        data = self.var(ir.PointerType(ir.PrimType(element), scope))
        return ir.Buffer(data.name, data, dtype, () if scope is Scope.VAR else shape, strides)

    def view(self):
        pointers = [var for var in self.vars if isinstance(var.type, ir.PointerType)]
        if pointers and self.chance(0.3):
            data = self.choice(pointers)
            return ir.Buffer(self.choice(NAMES), data, data.type.element.dtype, ())
        source = self.choice(self.buffers)
        dtype = self.choice([dtype for dtype in DTYPES if dtype.bytes <= source.dtype.bytes])
        shape = source.shape[::-1]
        if source.scope is not Scope.VAR and self.chance(0.7):
            shape += (self.size(source.dtype.bytes // dtype.bytes),)
        return replace(source, name=self.choice(NAMES), dtype=dtype, shape=shape, strides=None)

    def region(self, buffer, extents):
        """One whose axes pair with `extents`, or None."""
        if len(extents) > len(buffer.shape):
            return None
        given = list(extents)
        while len(given) < len(buffer.shape):
            given.insert(self.randint(0, len(given)), self.size(1))
        starts = build.whole(buffer).starts if self.chance(0.4) else self.indices(buffer)
        return ir.Region(buffer, starts, tuple(given))

    def tile_operation(self):
        on_chip = [buffer for buffer in self.buffers if buffer.scope is not Scope.GLOBAL and buffer.shape]
        src, dst, other = self.choices(on_chip if on_chip and self.chance(0.8) else self.buffers, k=3)
        if ir.Parallel in self.enclosing and dst.scope not in (Scope.LOCAL, Scope.VAR):
            return None
        op = self.choice([op for op in FOLDS if dst.dtype.kind in INTRINSICS[op].kinds])
        extents = [
            self.index() if self.chance(0.2) else self.size(4) for _ in src.shape[self.randint(0, 1) :]
        ]
        source = build.whole(src) if self.chance(0.3) else self.region(src, extents)
        kind, axis = self.randrange(5), self.randrange(len(src.shape) or 1)
        paired = [source.extents[each] for each in source.axes if kind != 0 or each != axis]
        target = self.region(dst, [build.cast(n, int64) for n in paired] if self.chance(0.1) else paired)
        if kind == 4:
            regions = [build.whole(buffer) for buffer in (src, other, dst)]
            if min(len(region.extents) for region in regions) < 2 or dst.dtype.kind == "bool":
                return None
            leading = [[self.size(1)] * (len(region.extents) - 2) for region in regions]
            regions = [
                self.region(region.buffer, [*ones, self.size(4), self.size(4)])
                for region, ones in zip(regions, leading, strict=True)
            ]
            return ir.Gemm(*regions, self.chance(0.5), self.chance(0.5), self.expr(bool_, 1))
        if target is None or (kind < 2 and not src.shape):
            return None
        if kind == 0:
            return ir.Reduce(op, source, target, axis, self.chance(0.5), self.chance(0.2))
        if kind == 1:
            return ir.Scan(op, source, target, axis, self.chance(0.5))
        if kind == 2:
            return ir.Copy(source, target, op if self.chance(0.3) else None)
        filler = dst.dtype if self.chance(0.8) else self.choice(SCALARS).with_lanes(dst.dtype.lanes)
        return ir.Fill(target, self.expr(filler, 1))

    # Statements

    def body(self, owner, indices=()):
        counts = len(self.vars), len(self.buffers)
        self.vars += indices
        self.enclosing.append(owner)
        length = self.randint(0, 8 if owner is ir.Launch else 3)
        body = tuple(each for _ in range(length) for each in self.statements() if each is not None)
        self.enclosing.pop()
        del self.vars[counts[0] :], self.buffers[counts[1] :]
        return body

    def statements(self):
        in_launch = ir.Launch in self.enclosing
        if not in_launch and self.chance(0.5):
            return [self.launch()]
        if len(self.enclosing) < 5 and self.chance(0.3):
            return [self.compound(in_launch)]
        if in_launch and self.buffers and self.chance(0.4):
            return [self.tile_operation()]
        if self.chance(0.25) or not self.buffers:
            buffer = self.buffer(self.choice(list(Scope)[1:]) if in_launch else Scope.GLOBAL)
            self.buffers.append(buffer)
            return [ir.Allocate(buffer), self.store(buffer) if self.chance(0.7) else None]
        return [self.simple()]

    def store(self, buffer):
        return ir.BufferStore(buffer, self.indices(buffer), self.expr(buffer.dtype, 3))

    def simple(self):
        kind, buffer = self.randrange(9), self.choice(self.buffers)
        innermost = next((owner for owner in reversed(self.enclosing) if owner is not ir.If), None)
        if kind == 0:
            value = self.expr(self.choice(DTYPES), 3)
            if self.chance(0.2):
                value = ir.AddressOf(buffer, self.indices(buffer))
            as_pointer = value.ty == ir.PrimType(uint64) and self.chance(0.5)
            self.vars.append(
                self.var(ir.PointerType(ir.PrimType(int32), "shared") if as_pointer else value.ty)
            )
            return ir.Bind(self.vars[-1], value)
        if kind == 1:
            self.buffers.append(buffer if self.chance(0.1) else self.view())
            return ir.DeclBuffer(self.buffers[-1])
        if kind == 2:
            op = self.choice([op for op in FOLDS if buffer.dtype.kind in INTRINSICS[op].kinds])
            operands = self.indices(buffer), self.expr(buffer.dtype)
            previous = self.var(buffer.dtype) if self.chance(0.5) else None
            self.vars += [previous] if previous else []
            return ir.Atomic(op, buffer, *operands, previous, self.choice(["relaxed", "acq_rel"]))
        if kind == 3:
            prefetch = ir.Call("prefetch", (ir.AddressOf(buffer, self.indices(buffer)),), bool_)
            return ir.Evaluate(self.choice([prefetch, ir.Call("sync_threads", (), int32)]))
        if kind == 4:
            return ir.Assert(self.expr(bool_), self.choice(TEXTS))
        if kind in (5, 6) and innermost in (ir.For, ir.While, ir.Parallel):
            return ir.Continue() if kind == 5 or innermost is ir.Parallel else ir.Break()
        return self.store(buffer)

    def index_vars(self, extents):
        return tuple(self.var(n.dtype if self.chance(0.9) else self.choice(INTEGERS)) for n in extents)

    def compound(self, in_launch):
        kind = self.randrange(7)
        if kind < 2:
            return ir.If(self.expr(bool_), self.body(ir.If), self.body(ir.If))
        if kind == 2:
            return ir.While(self.expr(bool_), self.body(ir.While))
        if kind == 3:
            return ir.Section(self.choice(TEXTS), self.body(ir.Section))
        if kind == 4 or not in_launch or ir.Parallel in self.enclosing:
            var = self.var(self.choice(INTEGERS))
            bounds = self.expr(var.dtype, 1), self.expr(var.dtype, 1)
            hints = self.choice(list(ir.LoopKind)), self.choice([0, 0, 3])
            return ir.For(var, *bounds, self.body(ir.For, [var]), *hints)
        extents = tuple(self.index() for _ in range(self.randint(1, 2)))
        indices = self.index_vars(extents)
        return ir.Parallel(indices, extents, self.body(ir.Parallel, indices))

    def launch(self):
        grid = tuple(self.index() for _ in range(self.randint(1, 3)))
        blocks, threads = self.index_vars(grid), self.index_vars([ir.Const(1, int32)] * 3)
        shape = self.choice([(128, 1, 1), (1, 1, 1), (4, 1, 2)])
        return ir.Launch(
            blocks, grid, threads, shape, self.body(ir.Launch, blocks + threads), self.choice(TEXTS)
        )

    def function(self):
        pointer = ir.PointerType(ir.PrimType(int32))
        scalars = [self.var(self.choice([*DTYPES, int32, pointer])) for _ in range(self.randrange(3))]
        sizes = [self.var(self.choice(INTEGERS)) for _ in range(self.randrange(3))]
        self.vars = scalars + sizes
        buffers = [self.buffer(Scope.GLOBAL) for _ in range(self.randrange(4))]
        if sizes:
            buffers.insert(0, build.buffer("sized", sizes, int32, Scope.GLOBAL))
        params = scalars + buffers
        if self.chance(0.3):
            self.shuffle(params)
        tensors = [position for position, param in enumerate(params) if isinstance(param, ir.Buffer)]
        outputs = tensors[self.randint(0, len(tensors)) :]
        self.shuffle(outputs)
        self.buffers = buffers
        return ir.PrimFunc(self.choice(NAMES[:7] * 2 + NAMES), tuple(params), self.body(None), tuple(outputs))
