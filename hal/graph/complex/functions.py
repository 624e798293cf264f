"""The elementwise functions of complex numbers, with C99's branch cuts and special values.

The inverse functions and tanh use Kahan's formulas ("Branch cuts for complex elementary functions").
"""

import math
from collections.abc import Callable

from hal.base import dtypes
from hal.graph.complex.numbers import Complex, Number, Real, apply, choose, where
from hal.graph.node import VIEWS

_MULTIPLIED_OUT = 100  # as in NumPy, smaller whole powers are products, so that they can be exact


def _moderated(z: Complex) -> tuple[Complex, Real]:
    """z times a power of 4 that keeps it away from overflow and from subnormals, and that power."""
    epsilon, largest = z.re.epsilon, z.re.largest
    ordinary = where(z.exceeds(4 / largest / epsilon), z.re.constant(1), epsilon**-2)
    scale = where(z.exceeds(largest / 4), 0.25, ordinary)
    return z.scaled(scale), scale


def multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def divide(a: Complex, b: Complex) -> Complex:
    """Smith's method: both are first divided by the larger part of the divisor."""
    (a, above), (b, below) = _moderated(a), _moderated(b)
    steep = abs(b.re) < abs(b.im)
    (large, small), (p, q) = choose(steep, b.swapped, b), choose(steep, a.swapped, a)
    zero = large.equals(0) & small.equals(0)
    ratio = small / large
    divisor = where(zero, 0, large + small * ratio)
    numerator = Complex(p + q * ratio, where(steep, p * ratio - q, q - p * ratio))
    re, im = choose(zero, a, numerator)
    return Complex(re / divisor, im / divisor).scaled(below / above)


def sign(z: Complex) -> Complex:
    (x, y), _ = _moderated(z)
    length = apply("hypot", x, y)

    def part(own: Real, other: Real) -> Real:
        dominant = own.is_infinite & ~other.is_infinite
        vanishes = length.equals(0) | (other.is_infinite & ~own.is_infinite)
        return where(dominant, apply("sign", own), where(vanishes, 0, own / length))

    return Complex(part(x, y), part(y, x))


def sqrt(z: Complex) -> Complex:
    (x, y), scale = _moderated(z)
    large = apply("sqrt", (abs(x) + apply("hypot", x, y)) * 0.5) / apply("sqrt", scale)
    small = where(large.equals(0), 0, abs(z.im) / (large + large))
    re, im = choose(z.re < 0, Complex(small, large), Complex(large, small))
    return Complex(where(y.is_infinite, math.inf, re), where(y.is_infinite, math.inf, im).with_sign(y))


def _near_overflow(x: Real) -> Real:
    """Where exp(x) is applied in two halves, because a sine or cosine may bring it back into range."""
    return x > math.log(x.largest) - 1


def exp(z: Complex) -> Complex:
    x, y = z
    halved = _near_overflow(x)
    size = apply("exp", where(halved, x * 0.5, x))
    re, im = Complex(apply("cos", y), apply("sin", y)).scaled(size).scaled(where(halved, size, 1))
    aimless = x.is_infinite & ~y.is_finite
    return Complex(where(aimless, size, re), where(y.equals(0), y, where(aimless, size * 0, im)))


def expm1(z: Complex) -> Complex:
    x, y = z
    whole, half_sine = exp(z), apply("sin", y * 0.5)
    near = apply("expm1", x) * apply("cos", y) - 2 * half_sine * half_sine
    return Complex(where(abs(x) < 1, near, whole.re - 1), whole.im)


def _plus_squares(start: Number, z: Complex) -> Real:
    """start + |z|², in twice the precision, since it may cancel."""
    parts = [apply(pick, abs(z.re), abs(z.im)) for pick in ("max", "min")]
    squares = [part * part for part in parts]
    total, error = start, z.re.constant(0)
    for term in squares + [apply("fma", part, part, -square) for part, square in zip(parts, squares)]:
        new = term + total
        taken = new - total
        total, error = new, error + ((total - (new - taken)) + (term - taken))
    return error + total


def _log_abs(z: Complex) -> Real:
    moderate, scale = _moderated(z)
    shift = where(scale < 1, math.log(4), where(scale > 1, z.re.constant(2 * math.log(z.re.epsilon)), 0))
    return apply("log", apply("hypot", *moderate)) + shift


def _log(z: Complex, excess: Real) -> Complex:
    """`excess` is |z|² - 1, which near the unit circle holds the digits that |z| has lost."""
    near = abs(excess) < 0.75
    return Complex(where(near, 0.5 * apply("log1p", excess), _log_abs(z)), apply("atan2", z.im, z.re))


def log(z: Complex) -> Complex:
    return _log(z, _plus_squares(-1, z))


def log1p(z: Complex) -> Complex:
    return _log(Complex(z.re + 1, z.im), _plus_squares(z.re + z.re, z))


def _literal(x: Real) -> float | None:
    node = x.node
    while node.op in VIEWS:
        node = node.inputs[0]
    return float(dtypes.from_bits(node.attr, node.dtype)) if node.op == "const" else None


def power(base: Complex, exponent: Complex) -> Complex:
    one, (n, im) = base.constant(1), map(_literal, exponent)
    if im == 0 and n is not None and 0 < n < _MULTIPLIED_OUT and n.is_integer():
        result = base
        for bit in f"{int(n):b}"[1:]:
            result = multiply(result, result)
            result = multiply(result, base) if bit == "1" else result
        return result
    count = left = abs(exponent.re)
    result, square, started = one, base, count < 0
    for _ in range(_MULTIPLIED_OUT.bit_length()):
        half = apply("floor", left * 0.5)
        odd = left > half + half
        result = choose(odd, choose(started, multiply(result, square), square), result)
        left, square, started = half, multiply(square, square), started | odd
    result = choose(exponent.re < 0, divide(one, result), result)
    whole = exponent.im.equals(0) & apply("floor", count).equals(count) & (count < _MULTIPLIED_OUT)
    result = choose(whole, result, exp(multiply(exponent, log(base))))
    zero = base.constant(0)
    of_zero = choose(exponent.re > 0, zero, base.constant(complex(math.nan, math.nan)))
    return choose(base.equals(zero) & ~exponent.equals(zero), of_zero, result)


def _hyperbolic(z: Complex, odd: bool) -> Complex:
    """sinh if `odd`, else cosh."""
    x, y = z
    halved = _near_overflow(abs(x))
    argument = where(halved, x * 0.5, x)
    sinh, cosh = apply("sinh", argument), apply("cosh", argument)
    first, second = (sinh, cosh) if odd else (cosh, sinh)
    re, im = Complex(first * apply("cos", y), second * apply("sin", y)).scaled(where(halved, 2 * cosh, 1))
    re = where(~y.is_finite & (first.is_infinite & x.is_infinite | first.equals(0)), first, re)
    im = where(y.equals(0), y * x.constant(1).with_sign(second) if not odd else y, im)
    return Complex(re, where(second.equals(0) & ~y.is_finite, 0, im))


def tanh(z: Complex) -> Complex:
    x, y = z
    tangent, sinh, decay = apply("tan", y), apply("sinh", x), apply("exp", -abs(x))
    secant2 = 1 + tangent * tangent
    divisor = 1 + secant2 * sinh * sinh
    near = Complex(secant2 * apply("sqrt", 1 + sinh * sinh) * sinh / divisor, tangent / divisor)
    far = Complex(apply("sign", x), where(y.is_finite, 4 * tangent / secant2 * decay * decay, 0))
    re, im = choose((abs(x) > -0.6 * math.log(x.epsilon)) & (y.is_finite | x.is_infinite), far, near)
    return Complex(where(x.equals(0), x, re), where(y.equals(0), y, im))


def _arcs(z: Complex) -> tuple[Real, Real, Real]:
    """The real parts of asin and acos, and the imaginary part of asin."""
    x, y = z
    far = z.exceeds(1 / x.epsilon)
    minus, plus = sqrt(Complex(1 - x, -y)), sqrt(Complex(1 + x, y))
    sine = apply("atan2", x, where(far, abs(y), minus.re * plus.re - minus.im * plus.im))
    cosine = apply("atan2", *choose(far, Complex(abs(y), x), Complex(minus.re, plus.re)))
    near = apply("asinh", minus.re * plus.im - minus.im * plus.re)
    return (
        where(x.equals(0), x, sine),
        where(x.equals(0), math.pi / 2, where(far, cosine, 2 * cosine)),
        where(far, _log_abs(z) + math.log(2), near).with_sign(y),
    )


def asin(z: Complex) -> Complex:
    re, _, im = _arcs(z)
    return Complex(re, im)


def acos(z: Complex) -> Complex:
    _, re, im = _arcs(z)
    return Complex(re, -im)


def acosh(z: Complex) -> Complex:
    re, im = acos(z)
    return Complex(abs(im), re.with_sign(z.im))


def atanh(z: Complex) -> Complex:
    x, y = abs(z.re), abs(z.im)
    far, at_pole = z.exceeds(1 / x.epsilon), x.equals(1) & (y < x.epsilon)
    re = 0.25 * apply("log1p", 4 * x / ((1 - x) * (1 - x) + y * y))
    re = where(at_pole, 0.5 * (math.log(2) - apply("log", y)), re)
    half = apply("hypot", x * 0.5, y * 0.5)
    re = where(half.is_infinite | x.equals(0), 0, where(far, x * 0.25 / half / half, re))
    im = 0.5 * apply("atan2", y + y, (1 - x) * (1 + x) - y * y)
    settled = y.is_infinite | (far & x.equals(x) & y.equals(y))
    return Complex(re.with_sign(z.re), where(settled, math.pi / 2, im).with_sign(z.im))


FUNCTIONS: dict[str, Callable[..., Complex | Real]] = {
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "abs": lambda z: apply("hypot", *z),
    "eq": Complex.equals,
    "ne": lambda a, b: ~a.equals(b),
    "mul": multiply,
    "div": divide,
    "pow": power,
    "sign": sign,
    "sqrt": sqrt,
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log2": lambda z: log(z).scaled(math.log2(math.e)),
    "log10": lambda z: log(z).scaled(math.log10(math.e)),
    "log1p": log1p,
    "sinh": lambda z: _hyperbolic(z, odd=True),
    "cosh": lambda z: _hyperbolic(z, odd=False),
    "tanh": tanh,
    "sin": lambda z: _hyperbolic(z.swapped, odd=True).swapped,
    "cos": lambda z: _hyperbolic(Complex(-z.im, z.re), odd=False),
    "tan": lambda z: tanh(z.swapped).swapped,
    "asin": asin,
    "acos": acos,
    "atan": lambda z: atanh(z.swapped).swapped,
    "asinh": lambda z: asin(z.swapped).swapped,
    "acosh": acosh,
    "atanh": atanh,
}
