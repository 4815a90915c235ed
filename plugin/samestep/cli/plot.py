"""Draws a mix over a run as SVG: one band for each source, as high as its share."""

from collections.abc import Iterator
from html import escape
from typing import Any

from samestep.cli.terminal import escaped

_LEFT, _TOP, _WIDTH, _HEIGHT, _LINE, _LETTER = 50, 20, 600, 300, 20, 8


def drawing(phases: list[dict[str, Any]], last_step: int) -> str:
    return "\n".join(_elements(phases, last_step)) + "\n"


def _elements(phases: list[dict[str, Any]], last_step: int) -> Iterator[str]:
    names, first = [escaped(name) for name in phases[0]["shares"]], phases[0]["step"]
    width = _LEFT + _WIDTH + 50 + _LETTER * max(map(len, names))
    height = _TOP + max(_HEIGHT + 50, _LINE * len(names))
    font = 'font-family="sans-serif" font-size="13"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {font}>'
    yield f'<rect width="{width}" height="{height}" fill="white"/>'
    steps = [*(phase["step"] for phase in phases), last_step + 1]
    places = [_LEFT + _WIDTH * (step - first) / (last_step + 1 - first) for step in steps]
    colours = [f"hsl({(210 + 137.5 * number) % 360:.0f}, 55%, 60%)" for number in range(len(names))]
    for phase, left, right in zip(phases, places, places[1:], strict=False):
        top = float(_TOP)
        for share, colour in zip(phase["shares"].values(), colours, strict=True):
            yield _box(left, top, right - left, share * _HEIGHT, colour)
            top += share * _HEIGHT
    for number, (name, colour) in enumerate(zip(names, colours, strict=True)):
        yield _box(_LEFT + _WIDTH + 15, _TOP + _LINE * number, 12, 12, colour)
        yield _text(_LEFT + _WIDTH + 33, _TOP + _LINE * number + 11, name, "start")
    for quarter in range(5):
        yield _text(_LEFT - 6, _TOP + _HEIGHT * (1 - quarter / 4) + 4, f"{25 * quarter}%", "end")
        step = first + (last_step - first) * quarter // 4
        yield _text(_LEFT + _WIDTH * quarter / 4, _TOP + _HEIGHT + 18, f"{step:,}", "middle")
    yield _text(_LEFT + _WIDTH / 2, _TOP + _HEIGHT + 40, "step", "middle")
    yield "</svg>"


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
