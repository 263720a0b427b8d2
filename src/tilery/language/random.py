"""Random numbers: a Philox4x32-10 stream for each thread, laid out as cuRAND's is.

The generator is from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011). It is traced like
any other code, in 32-bit arithmetic, so that every target gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilery import ir
from tilery.dtypes import DType, bool_, float32, float64, int32, uint32, uint64
from tilery.ir import Expr, build
from tilery.ir.build import call, cast, select
from tilery.language.allocation import alloc_var
from tilery.language.buffers import Point, suggested_name
from tilery.language.diagnostics import builtin, here, mistake, unsupported
from tilery.language.launch import enclosing_launch
from tilery.language.promotion import operate, typed
from tilery.language.scalars import Scalar, Symbol, integer
from tilery.language.tracer import Kind, Tracer, current

_GENERATOR = "curandStatePhilox4_32_10_t"
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10


class Stream:
    """Per-thread variables. `counter` is that of the next four words, and `words` hold the present four."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self.owner = tracer, tracer.innermost(Kind.PARALLEL, Kind.KERNEL)
        self.key, self.counter, self.words = (
            [self._variable(f"{name}{i}", uint32) for i in range(count)]
            for name, count in (("key", 2), ("counter", 4), ("word", 4))
        )
        self.position = self._variable("position", uint32)  # among the four
        self.has_words = self._variable("has_words", bool_)
        # The second value of a pair of normal ones waits for the next call.
        self.has_spare = {dtype: self._variable(f"has_spare_{dtype}", bool_) for dtype in (float32, float64)}
        self._spares: dict[DType, Point] = {}

    def _variable(self, name: str, dtype: DType) -> Point:
        outer, self._tracer.suggested_name = self._tracer.suggested_name, f"rng_{name}"
        variable = alloc_var(dtype)
        self._tracer.suggested_name = outer
        return variable.place

    def _set(self, places: Sequence[Point], values: Sequence[Expr]) -> None:
        """All at once."""
        named = [each if isinstance(each, ir.Const) else self._tracer.bind("next", each) for each in values]
        for place, value in zip(places, named, strict=True):
            place.store(value)

    @contextmanager
    def _when(self, condition: Expr) -> Iterator[None]:
        block = self._tracer.open(Kind.BRANCH)
        yield
        self._tracer.emit_compound(ir.If(condition, self._tracer.close(block), span=here()))

    def start(self, seed: Expr, sequence: Expr, offset: Expr) -> None:
        low, high = _halves(offset)
        blocks = call("bit_or", call("shr", low, 2), call("shl", high, 30)), call("shr", high, 2)
        self._set(
            [*self.key, *self.counter, self.position, self.has_words, *self.has_spare.values()],
            [*_halves(seed), *blocks, *_halves(sequence), call("bit_and", low, 3), *[build.FALSE] * 3],
        )

    def _generate(self) -> None:
        counter, key = _loads(self.counter), _loads(self.key)
        self._set(self.words, counter)
        step = build.var("round", int32)
        block = self._tracer.open(Kind.LOOP, [step])
        a, b, c, d = _loads(self.words)
        first, second = (build.const(factor, uint32) for factor in _MULTIPLIERS)
        keys = [
            call("add", k, call("mul", cast(step, uint32), by)) for k, by in zip(key, _KEY_STEPS, strict=True)
        ]
        upper = call("bit_xor", call("bit_xor", call("mul_high", c, second), b), keys[0])
        lower = call("bit_xor", call("bit_xor", call("mul_high", a, first), d), keys[1])
        self._set(self.words, [upper, call("mul", c, second), lower, call("mul", a, first)])
        body = self._tracer.close(block)
        self._tracer.emit_compound(
            ir.For(step, typed(0), typed(_ROUNDS), body, ir.LoopKind.UNROLL, span=here())
        )
        carries = (build.all_of(call("eq", word, uint32.max_value) for word in counter[:i]) for i in range(4))
        self._set(
            self.counter, [call("add", w, cast(by, uint32)) for w, by in zip(counter, carries, strict=True)]
        )

    def word(self) -> Expr:
        position, has_words, *words = _loads([self.position, self.has_words, *self.words])
        with self._when(call("not", has_words)):
            self._generate()
        chosen = words[3]
        for place in (2, 1, 0):
            chosen = select(call("eq", position, place), words[place], chosen)
        drawn = self._tracer.bind(suggested_name("random"), chosen)
        following = call("bit_and", call("add", position, 1), 3)
        self._set([self.position, self.has_words], [following, call("ne", position, 3)])
        return drawn

    def uniform(self, dtype: DType) -> Expr:
        """Above 0, and up to 1."""
        return _scaled(self.word(), dtype, 2.0**-32, 2.0**-33 if dtype == float32 else 2.0**-32)

    def _fine_uniform(self) -> Expr:
        low, high = (cast(self.word(), uint64) for _ in range(2))
        return _scaled(call("bit_xor", low, call("shl", high, 21)), float64, 2.0**-53, 2.0**-54)

    def normal(self, dtype: DType) -> Expr:
        """By the Box-Muller transform."""
        spare, has_spare, result = self._spare(dtype), self.has_spare[dtype], self._variable("normal", dtype)
        result.store(spare.load())
        with self._when(call("not", has_spare.load().expr)):
            u, v = (self.uniform(dtype) if dtype == float32 else self._fine_uniform() for _ in range(2))
            radius = self._tracer.bind("radius", call("sqrt", call("mul", call("log", u), -2.0)))
            angle = self._tracer.bind("angle", call("mul", v, math.tau))
            self._set([result, spare], [call("mul", call(op, angle), radius) for op in ("sin", "cos")])
        has_spare.store(call("not", has_spare.load().expr))
        return self._tracer.bind(suggested_name("random"), result.load().expr)

    def _spare(self, dtype: DType) -> Point:
        """Made on first use, since some targets lack float64."""
        if dtype not in self._spares:
            buffer = build.buffer("rng_spare", (), dtype, ir.Scope.VAR)
            for statement in (ir.Allocate(buffer), ir.BufferStore(buffer, (), build.const(0, dtype))):
                self._tracer.insert(statement, self.owner or self._tracer.blocks[0], 0)
            self._spares[dtype] = Point(buffer, ())
        return self._spares[dtype]


def _loads(places: Sequence[Point]) -> list[Expr]:
    return [ir.BufferLoad(place.buffer, ()) for place in places]


def _halves(value: Expr) -> tuple[Expr, Expr]:
    """Of the uint64 that C would convert it to."""
    if value.dtype.bits < 64 and value.dtype.kind != "int":
        return cast(value, uint32), build.const(0, uint32)
    high = call("shr", value, min(32, value.dtype.bits - 1))
    return cast(value, uint32), cast(high, uint32)


def _scaled(bits: Expr, dtype: DType, step: float, least: float) -> Expr:
    return call("add", call("mul", cast(bits, dtype), step), least)


def _live_stream(tracer: Tracer) -> Stream | None:
    return next((each for each in tracer.random_streams[::-1] if tracer.is_live(each.position.buffer)), None)


def _stream(what: str) -> Stream:
    tracer = current(what)
    tracer.check_unconditional(what)
    stream = _live_stream(tracer)
    if stream is None:
        raise mistake(f"{what} has no stream to draw from", "call T.rng_init(seed) first, in the same kernel")
    return stream


@builtin
def rng_init(seed: object, seq: object = None, off: object = 0, generator: str = _GENERATOR) -> None:
    """Start this thread's stream `off` words into the sequence `seq`, by default the thread's number."""
    tracer = current("T.rng_init")
    if generator != _GENERATOR:
        raise unsupported(f"the generator {generator}", "leave it out, to use Philox")
    if seq is None:
        launch = enclosing_launch("T.rng_init without seq")
        seq = operate("add", operate("mul", launch.block_vars[0], launch.threads[0]), launch.thread_vars[0])
    given = [integer(value, role) for value, role in ((seed, "seed"), (seq, "seq"), (off, "off"))]
    stream = _live_stream(tracer)
    if stream is None or stream.owner is not tracer.innermost(Kind.PARALLEL, Kind.KERNEL):
        tracer.random_streams.append(stream := Stream(tracer))
    stream.start(*given)


@builtin
def rng_rand() -> Scalar:
    """The next uint32."""
    return Symbol(_stream("T.rng_rand").word())


@builtin
def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Scalar:
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise mistake(
            f"T.rng_rand_float has no {dist!r} numbers of {bit} bits",
            'use 32 or 64, and "uniform" or "normal"',
        )
    stream, dtype = _stream("T.rng_rand_float"), DType(f"float{bit}")
    return Scalar(stream.uniform(dtype) if dist == "uniform" else stream.normal(dtype))
