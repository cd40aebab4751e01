"""Laying out recorded JSON and Markdown. Each function gives None for a text that is best left as it is."""

import json
import re

from markdown_it import MarkdownIt
from markupsafe import Markup, escape

_SHORT_JSON = 60  # characters, which read well on one line
_DEEPEST_INDENT = 10
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[{\[] *[}\]]|[{\[,] *|[}\]]|[^"{}\[\],]+')
_LONGEST_MARKDOWN = 20_000  # characters: the parser is slow on some texts
_WORD = re.compile(r"[^\W_]+")
# Addresses stay in sight as text, and an entity cannot spell a control character.
_MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True, "maxNesting": 16}).disable(
    ["link", "image", "autolink", "reference", "entity"]
)


def json_layout(text: str) -> Markup | None:
    """Put each member of one line of JSON in an indented box. No character is added, dropped or changed."""
    if len(text) <= _SHORT_JSON or "\n" in text.strip() or not _is_json(text):
        return None
    pieces, depth = [], 0
    for token in _JSON_TOKEN.findall(text):
        piece, mark = str(escape(token)), token.rstrip(" ")
        if mark in ("{", "["):
            depth += 1
            piece += '<div class="members"><div>' if depth <= _DEEPEST_INDENT else ""
        elif mark in ("}", "]"):
            piece = "</div></div>" + piece if depth <= _DEEPEST_INDENT else piece
            depth -= 1
        elif mark == "," and depth <= _DEEPEST_INDENT:
            piece += "</div><div>"
        pieces.append(piece)
    return Markup("".join(pieces))


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_int=str), dict | list)
    except (ValueError, RecursionError):
        return False


def markdown_layout(text: str) -> Markup | None:
    """Render Markdown with no link, image, style or real heading, unless that would lose a word."""
    lines = text.splitlines()
    # The parser fills up every short row of a table.
    cells = len(lines) * max((line.count("|") for line in lines), default=0)
    if len(text) > _LONGEST_MARKDOWN or cells > len(text):
        return None
    tokens = _MARKDOWN.parse(text)
    if all(each.tag in ("", "p", "br") for token in tokens for each in (token, *(token.children or ()))):
        return None
    for token in tokens:
        token.attrs = {}
        if token.type in ("heading_open", "heading_close"):
            token.tag, token.attrs = "p", {"class": "heading"} if token.nesting > 0 else {}
        elif token.type == "list_item_open" and token.info:
            token.attrs = {"value": token.info}  # or the browser would count for itself
    rendered = _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
    return Markup(rendered) if set(_WORD.findall(text)) <= set(_WORD.findall(rendered)) else None
