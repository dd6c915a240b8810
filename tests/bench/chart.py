"""Renders the README's chart, which compares ours with the better official worker in each labelled row."""

from collections.abc import Sequence
from html import escape

from bench.report import format_number
from bench.results import OURS, Row

WIDTH, HEADER_HEIGHT, ROW_HEIGHT, BAR_HEIGHT = 840, 64, 40, 13
BARS_LEFT, BARS_WIDTH = 350, 270
OUR_COLOUR, REFERENCE_COLOUR = "#0b6bcb", "#b6bec9"


def render_chart(rows: Sequence[Row]) -> str:
    labelled_rows = [row for row in rows if row.chart_label]
    height = HEADER_HEIGHT + ROW_HEIGHT * len(labelled_rows) + 8
    elements = [
        # An opaque background keeps the chart readable on a dark page.
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#fff"/>',
        _render_text(16, 26, "sandbox-operator beside the better official worker", 'font-size="16" font-weight="600"'),
        _render_text(16, 45, "Medians against a local simulator. Shorter is better; each pair has its own scale."),
    ]
    for index, row in enumerate(labelled_rows):
        elements += _render_bar_pair(row, HEADER_HEIGHT + ROW_HEIGHT * index)
    style = 'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328"'
    opening_tag = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" {style}>'
    return "\n".join([opening_tag, *elements, "</svg>\n"])


def _render_bar_pair(row: Row, top: int) -> list[str]:
    reference = row.find_best_reference()
    max_value = max(row.compute_value(OURS), row.compute_value(reference))
    elements = [
        _render_text(16, top + 18, row.chart_label or "", 'font-size="13"'),
        _render_text(
            WIDTH - 16, top + 19, f"{row.compute_score():.1f}x", 'font-size="15" font-weight="600" text-anchor="end"'
        ),
    ]
    for contender, colour, y in [(OURS, OUR_COLOUR, top), (reference, REFERENCE_COLOUR, top + BAR_HEIGHT + 2)]:
        width = max(1.0, BARS_WIDTH * row.compute_value(contender) / max_value)
        elements.append(f'<rect x="{BARS_LEFT}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>')
        elements.append(
            _render_text(
                BARS_LEFT + width + 6, y + 11, f"{format_number(row.compute_value(contender))} {row.unit}, {contender}"
            )
        )
    return elements


def _render_text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'
