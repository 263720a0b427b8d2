"""Source text as HTML, for notebooks.

Front ends drop style sheets and do not say which theme they have. So there is no background, and each colour
is a middle tone, mixed with that of the surrounding text where the browser can do that.
"""

from __future__ import annotations

import html
import itertools

from pygments.lexers import get_lexer_by_name
from pygments.token import Token

# The first that holds a token counts.
_COLOURS = {
    Token.Comment.Preproc: "#c06a2b",
    Token.Comment.PreprocFile: "#2e9150",
    Token.Comment: "#787f87",
    Token.Keyword.Type: "#1c8c96",
    Token.Keyword: "#a862d8",
    Token.Operator.Word: "#a862d8",
    Token.Name.Builtin: "#1c8c96",
    Token.Name.Decorator: "#c06a2b",
    Token.Name.Function: "#3a7fe0",
    Token.Literal.String: "#2e9150",
    Token.Literal.Number: "#c06a2b",
}
_LEXERS = {".py": "python", ".c": "c", ".cl": "c", ".cu": "cuda", ".hip": "cuda", ".wgsl": "wgsl"}
_BOX = (
    "margin:0.3em 0;padding:0.6em;max-height:36em;overflow:auto;white-space:pre;line-height:1.3;"
    "color:inherit;background:none;border:1px solid #8886;border-radius:4px"
)


def highlight(title: str, source: str, suffix: str) -> str:
    """`suffix` is that of a file in the language of `source`."""
    tokens = get_lexer_by_name(_LEXERS.get(suffix, "cpp"), stripnl=False, ensurenl=False).get_tokens(source)
    runs = itertools.groupby(tokens, lambda token: _colour(token[0]))
    body = "".join(_painted("".join(text for _, text in run), colour) for colour, run in runs)
    page = f'<div><code>{html.escape(title)}</code><pre style="{_BOX}">\n{body}</pre></div>'
    return page.encode(errors="backslashreplace").decode()  # A path need not be UTF-8, but a notebook must.


def _colour(kind: object) -> str | None:
    return next((colour for group, colour in _COLOURS.items() if kind in group), None)


def _painted(text: str, colour: str | None) -> str:
    if colour is None:
        return html.escape(text)
    style = f"color:{colour};color:color-mix(in srgb,{colour} 75%,currentColor)"
    return f'<span style="{style}">{html.escape(text)}</span>'
