"""The shared frame of the UI's charts: self-contained SVG images."""

from base64 import b64encode
from collections.abc import Callable, Iterable

LEFT, RIGHT, TOP, BOTTOM = 64, 700, 20, 208
SERIES_COLOR, _AXIS_COLOR = "#4e7cff", "#8a8f98"  # legible in the UI's light and dark themes
_WIDTH, _HEIGHT = 720, 240


def get_y_coordinate(fraction: float) -> float:
    return BOTTOM - fraction * (BOTTOM - TOP)


def render_chart(elements: Iterable[str], format_label: Callable[[float], str]) -> str:
    """Return an SVG as a `data:` URL. `format_label` labels the grid line at a fraction of the height."""
    grid = ""
    for fraction in (0, 0.5, 1):
        y = get_y_coordinate(fraction)
        grid += f'<path d="M{LEFT} {y}H{RIGHT}" stroke="{_AXIS_COLOR}" stroke-opacity=".35"/>'
        grid += f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{format_label(fraction)}</text>'
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="12" fill="{_AXIS_COLOR}">'
        f"{grid}{''.join(elements)}</svg>"
    )
    return f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
