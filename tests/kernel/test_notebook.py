"""What a notebook shows of kernels and programs."""

import html
import inspect
import re
import textwrap

import pytest

import tilery
import tilery.language as T
from support import programs
from tilery.ir.printer.highlighting import highlight

MARKUP = "</pre><script>alert('&')</script>"


def shown(page):
    """The title and the source, as a reader sees them."""
    assert set(re.findall(r"</?(\w+)", page)) == {"div", "code", "pre", "span"}
    parts = re.fullmatch(r"<div><code>(.*)</code><pre [^>]*>\n(.*)</pre></div>", page, re.DOTALL).groups()
    return tuple(html.unescape(re.sub(r"<[^>]*>", "", part)) for part in parts)


@pytest.mark.filterwarnings("ignore:the .* target does not give")
@pytest.mark.parametrize("kind", ["cpu", "interpreter", "opencl", "metal", "webgpu"])
def test_a_kernel_shows_its_source(kind):
    kernel = tilery.compile(programs.scale(), target=kind)
    assert shown(kernel._repr_html_()) == (repr(kernel), kernel.kernel_source)


def test_a_program_shows_its_script_and_markup_stays_text():
    @T.prim_func
    def noisy(X: T.Tensor((1,))):
        with T.Kernel(1):
            T.print(X[0], MARKUP)

    assert MARKUP in noisy.script()
    assert shown(noisy._repr_html_())[1] == shown(tilery.jit(noisy)._repr_html_())[1] == noisy.script()
    assert shown(highlight(MARKUP, f"// {MARKUP} \udcff", ".cu")) == (MARKUP, f"// {MARKUP} \\udcff")


def test_a_function_with_arguments_shows_what_was_written():
    @tilery.autotune(configs=[{"size": 1}])
    @tilery.jit
    def factory(size):
        raise AssertionError("showing a function does not trace it")

    assert shown(factory._repr_html_())[1] == textwrap.dedent(inspect.getsource(factory.jit_function.func))


@pytest.mark.parametrize(("text", "background"), [("212121", "ffffff"), ("cccccc", "1f1f1f")])
def test_colours_can_be_read_on_light_and_dark_themes(text, background):
    def channels(colour):
        return [value / 255 for value in bytes.fromhex(colour)]

    def contrast(colour):  # as WCAG defines it
        def luminance(rgb):
            linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in rgb]
            return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

        low, high = sorted([luminance(colour), luminance(channels(background))])
        return high / low

    page = highlight("", '#include <a.h>\nint f() { return g("a", 1); } // b\n', ".c")
    colours = set(re.findall(r"color-mix\(in srgb,#(\w+) (\d+)%,currentColor\)", page))
    assert len(colours) == 6
    for colour, percent in colours:
        share, plain = int(percent) / 100, channels(colour)
        mixed = [share * a + (1 - share) * b for a, b in zip(plain, channels(text), strict=True)]
        assert contrast(mixed) >= 4.5 and contrast(plain) >= 3.5
