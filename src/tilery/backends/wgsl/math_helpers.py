"""Functions of f32 that are right to a few ULP for every argument, which WGSL's own need not be.

They rely on no fused multiply-add. Where a step must be rounded as it is written, `opaque` keeps a driver
from regrouping it. An entry that is no operator of the IR spells out its own signature.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

_INF = "bitcast<f32>(@opaque<uint32>(0x7f800000u))"
_NAN = "bitcast<f32>(@opaque<uint32>(0x7fc00000u))"


def _polynomial(x: str, coefficients: Iterable[float]) -> str:
    """In Horner's form. The constant term comes first."""
    *lower, text = (f"{value:.9g}f" for value in coefficients)
    for depth, coefficient in enumerate(reversed(lower)):
        text = f"{coefficient} + {x} * {f'({text})' if depth else text}"
    return text


def _taylor(x: str, powers: range, sign: int = 1) -> str:
    return _polynomial(x, (sign**place / math.factorial(power) for place, power in enumerate(powers)))


# Least-squares fits at Chebyshev nodes.
_ERF_BY_X = (1.1283791, -0.37612626, 0.11283597, -0.026854329, 0.005189312, -0.0008018855, 7.8824974e-05)
_LOG_ERFC = (-1.8496056, -2.6389627, -0.84316945, -0.041295804, 0.009555311, -0.0015962052, 0.00013195934)
_ATAN_TAIL = (-0.3333333, 0.1999955, -0.14264223, 0.10746199, -0.06459045)

_EXPONENTIALS = {
    "scale": """
        // a * 2^n, for n from -252 to 254.
        fn @self(a: f32, n: i32) -> f32 {
            let half = n >> 1u;
            return @opaque(a * bitcast<f32>((half + 127) << 23u)) * bitcast<f32>((n - half + 127) << 23u);
        }""",
    "exp_reduced": f"""
        // e^r * 2^n, for r within 0.35 of 0.
        fn @self(r: f32, n: f32) -> f32 {{
            return @scale({_taylor("r", range(8))}, i32(n));
        }}""",
    "exp_scaled": """
        // e^a * 2^shift.
        fn @self(a: f32, shift: f32) -> f32 {
            let x = clamp(a, -110.0f, 110.0f);
            let n = round(x * 1.44269504f);
            let r = @opaque(x - n * 0.693359375f) + n * 2.1219444e-4f;
            return select(@exp_reduced(r, n + shift), a, @isnan(a));
        }""",
    "exp": "@exp_scaled(a, 0.0f)",
    "exp2": """
        let x = clamp(a, -160.0f, 160.0f);
        let n = round(x);
        return select(@exp_reduced((x - n) * 0.693147181f, n), a, @isnan(a));""",
    "exp10": """
        let x = clamp(a, -48.0f, 48.0f);
        let n = round(x * 3.32192809f);
        let r = @opaque(x - n * 0.30078125f) - n * 2.48745664e-4f;
        return select(@exp_reduced(r * 2.30258509f, n), a, @isnan(a));""",
    "sigmoid": """
        let small = @exp(-abs(a));
        return select(1.0f, small, a < 0.0f) / (1.0f + small);""",
    "sinh": f"""
        let half = @exp_scaled(abs(a), -1.0f);
        let z = a * a;
        let series = a + a * z * ({_taylor("z", range(3, 13, 2))});
        return @copysign(select(half - 0.25f / half, series, z < 1.0f), a);""",
    "cosh": """
        let half = @exp_scaled(abs(a), -1.0f);
        return half + 0.25f / half;""",
    "tanh": f"""
        let z = a * a;
        let series = a + a * z * ({_taylor("z", range(3, 11, 2))});
        let near = series / ({_taylor("z", range(0, 10, 2))});
        let far = 1.0f - 2.0f / (@exp(2.0f * min(abs(a), 10.0f)) + 1.0f);
        return select(@copysign(select(far, near, z < 0.36f), a), a, @isnan(a));""",
    "erf": f"""
        let z = a * a;
        let t = min(abs(a), 4.0f) - 1.0f;
        let near = a * ({_polynomial("z", _ERF_BY_X)});
        let far = 1.0f - @exp({_polynomial("t", _LOG_ERFC)});
        return select(@copysign(select(far, near, z < 1.0f), a), a, @isnan(a));""",
}

_LOGARITHMS = {
    "unpack": """
        // (m, e) with |a| = m * 2^e, and m from 2^23 up to 2^24.
        fn @self(a: f32) -> vec2<i32> {
            let bits = bitcast<i32>(a) & 0x7fffffff;
            let shift = max(countLeadingZeros(bits) - 8, 0);
            return vec2(((bits << u32(shift)) & 0x7fffff) | 0x800000, max(bits >> 23u, 1) - shift - 150);
        }""",
    "split": """
        // (m, e) with |a| = m * 2^e, and m within a factor of sqrt(2) of 1.
        fn @self(a: f32) -> vec2<f32> {
            let parts = @unpack(a);
            let is_large = parts.x > 0xb504f3;
            let m = f32(parts.x) * select(0x1p-23f, 0x1p-24f, is_large);
            return vec2(@opaque(m), f32(parts.y + 23 + i32(is_large)));
        }""",
    "atanh_tail": f"""
        // atanh(s) / s - 1, for s within 0.172 of 0.
        fn @self(s: f32) -> f32 {{
            let z = s * s;
            return z * ({_polynomial("z", (1 / power for power in range(3, 13, 2)))});
        }}""",
    "log_reduced": """
        // log(1 + a), for a from -0.293 to 0.415.
        fn @self(a: f32) -> f32 {
            let f = @opaque(a);
            let s = f / (2.0f + f);
            return f - @opaque(s * (f - 2.0f * @atanh_tail(s)));
        }""",
    "log_or_limit": f"""
        // `value`, unless the logarithm of `a` is not finite.
        fn @self(a: f32, value: f32) -> f32 {{
            let bits = bitcast<u32>(a);
            let limit = select(select({_NAN}, a, bits == 0x7f800000u), -{_INF}, (bits << 1u) == 0u);
            return select(limit, value, bits - 1u < 0x7f7fffffu);
        }}""",
    "log": """
        let parts = @split(a);
        let low = @opaque(@log_reduced(parts.x - 1.0f) - parts.y * 2.1219444e-4f);
        return @log_or_limit(a, parts.y * 0.693359375f + low);""",
    "log2": """
        let parts = @split(a);
        return @log_or_limit(a, parts.y + @log_reduced(parts.x - 1.0f) * 1.44269504f);""",
    "log10": """
        let parts = @split(a);
        let low = @opaque(@log_reduced(parts.x - 1.0f) * 0.434294482f + parts.y * 2.48745664e-4f);
        return @log_or_limit(a, parts.y * 0.30078125f + low);""",
    "log1p": "select(@log(1.0f + a), @log_reduced(a), (a > -0.29f) & (a < 0.41f))",
    "leading": """
        // The first 12 bits of `a`. The product of two such numbers is exact.
        fn @self(a: f32) -> f32 { return bitcast<f32>(bitcast<u32>(a) & 0xfffff000u); }""",
    "log2_pair": """
        // log2 |a| to about 32 bits, as a leading part and the rest.
        fn @self(a: f32) -> vec2<f32> {
            let parts = @split(a);
            let f = @opaque(parts.x - 1.0f);
            let d = @opaque(parts.x + 1.0f);
            let s = f / d;
            let s_high = @leading(s);
            let d_high = @leading(d);
            let d_low = parts.x - @opaque(d_high - 1.0f);
            let s_low = (@opaque(f - s_high * d_high) - s_high * d_low) / d;
            let high = @opaque(s_high * 2.884765625f);
            let low = @opaque(s_high * 6.24456778e-4f + (s_low + s * @atanh_tail(s)) * 2.88539008f);
            let first = @leading(parts.y + high + low);
            return vec2(first, @opaque(@opaque(parts.y - first) + high) + low);
        }""",
    "pow": f"""
        let l = @log2_pair(a);
        let b_high = @leading(b);
        let high = @opaque(b_high * l.x);
        let low = @opaque(@opaque(b - b_high) * l.x + b * l.y);
        let n = round(high + low);
        var size = @exp_reduced((@opaque(high - n) + low) * 0.693147181f, n);
        let is_zero = (bitcast<u32>(a) << 1u) == 0u;
        let is_extreme = is_zero | @isinf(a) | @isinf(b) | (abs(b * l.x) > 200.0f);
        size = select(size, select(0.0f, {_INF}, (abs(a) > 1.0f) == (b > 0.0f)), is_extreme);
        size = select(select(size, a * a, b == 2.0f), abs(a), (b == 1.0f) | (abs(a) == 1.0f));
        let is_whole = floor(b) == b;
        let is_odd = is_whole & (floor(b * 0.5f) * 2.0f != b);
        let is_nan = @isnan(a) | @isnan(b) | ((a < 0.0f) & !@isinf(a) & !is_whole);
        let value = select(select(size, @copysign(size, a), is_odd), {_NAN}, is_nan);
        return select(value, 1.0f, (bitcast<u32>(a) == 0x3f800000u) | ((bitcast<u32>(b) << 1u) == 0u));""",
    "fmod": f"""
        if (!@isfinite(a) | @isnan(b) | ((bitcast<u32>(b) << 1u) == 0u)) {{ return {_NAN}; }}
        if ((bitcast<u32>(a) << 1u) < (bitcast<u32>(b) << 1u)) {{ return a; }}
        let x = @unpack(a);
        let y = @unpack(b);
        var rest = u32(x.x) % u32(y.x);
        for (var left = x.y - y.y; left > 0; left -= 8) {{ rest = (rest << u32(min(left, 8))) % u32(y.x); }}
        return @copysign(@scale(f32(rest), y.y), a);""",
}

_ANGLES = {
    "product_high": """
        // The high word of m * w, for m below 2^24.
        fn @self(m: u32, w: u32) -> u32 {
            let first = (m * (w & 0xffu)) >> 8u;
            let second = (first + m * ((w >> 8u) & 0xffu)) >> 8u;
            let third = (second + m * ((w >> 16u) & 0xffu)) >> 8u;
            return (third + m * (w >> 24u)) >> 8u;
        }""",
    "quarter_turns": f"""
        // (r, n) with |a| = r + n * pi / 2 but for whole turns, and r within pi / 4 of 0.
        fn @self(a: f32) -> vec2<f32> {{
            var two_by_pi = array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u,
                0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu);
            // Bits before `place` only add whole turns.
            let parts = @unpack(a);
            let place = u32(clamp(parts.y + 30, 0, 134));
            let at = place >> 5u;
            let words = vec4(two_by_pi[at], two_by_pi[at + 1u], two_by_pi[at + 2u], two_by_pi[at + 3u]);
            let w = (words.xyz << vec3(place & 31u)) | ((words.yzw >> vec3(1u)) >> vec3(31u - (place & 31u)));
            let m = u32(parts.x);
            let low = m * w.y + @product_high(m, w.z);
            let high = m * w.x + @product_high(m, w.y) + u32(low < (m * w.y)) + (low >> 31u);
            let n = (high + 0x20000000u) >> 30u;
            let r = (f32(i32(high - (n << 30u))) + f32(i32(low)) * 0x1p-32f) * 1.46291808e-9f;
            let reduced = select(vec2(r, f32(n)), vec2(abs(a), 0.0f), abs(a) < 0.785f);
            return select(vec2({_NAN}, 0.0f), reduced, @isfinite(a));
        }}""",
    "sin_turned": f"""
        // sin(r + n * pi / 2), for r within pi / 4 of 0.
        fn @self(r: f32, n: f32) -> f32 {{
            let z = r * r;
            let sine = r - r * z * ({_taylor("z", range(3, 11, 2), -1)});
            let cosine = {_taylor("z", range(0, 12, 2), -1)};
            let size = select(sine, cosine, (u32(n) & 1u) != 0u);
            return select(size, -size, (u32(n) & 2u) != 0u);
        }}""",
    "sin": """
        let parts = @quarter_turns(a);
        return @sin_turned(parts.x, parts.y) * @copysign(1.0f, a);""",
    "cos": """
        let parts = @quarter_turns(a);
        return @sin_turned(parts.x, parts.y + 1.0f);""",
    "tan": """
        let parts = @quarter_turns(a);
        return @sin_turned(parts.x, parts.y) / @sin_turned(parts.x, parts.y + 1.0f) * @copysign(1.0f, a);""",
    "atan2": f"""
        let is_steep = abs(a) > abs(b);
        let large = select(abs(b), abs(a), is_steep);
        let slope = select(select(abs(a), abs(b), is_steep) / large, f32(large > 0.0f), abs(a) == abs(b));
        let is_high = slope > 0.414213562f;
        let t = select(slope, (slope - 1.0f) / (slope + 1.0f), is_high);
        let z = t * t;
        let series = t + t * z * ({_polynomial("z", _ATAN_TAIL)});
        let octant = select(0.0f, 0.785398163f, is_high) + @opaque(series);
        let quadrant = @opaque(select(octant, 1.57079633f - @opaque(octant), is_steep));
        let angle = select(quadrant, 3.14159265f - quadrant, bitcast<i32>(b) < 0);
        return select(@copysign(angle, a), {_NAN}, @isnan(a) | @isnan(b));""",
    "atan": "@atan2(a, 1.0f)",
    "asin": "@atan2(a, sqrt(@opaque(1.0f - a) * @opaque(1.0f + a)))",
    "acos": "@atan2(sqrt(@opaque(1.0f - a) * @opaque(1.0f + a)), a)",
}

MATH = _EXPONENTIALS | _LOGARITHMS | _ANGLES
