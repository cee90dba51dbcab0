"""Renders percentages against the trigger as SVG line charts, side by side."""

import math
from html import escape

from chart import STYLE

PANEL_WIDTH_PX = 430
LEFT_MARGIN_PX = 60
PLOT_WIDTH_PX = 340
PLOT_PADDING_PX = 24
TOP_PX = 52
BOTTOM_PX = 272
HEIGHT_PX = 360
LEGEND_ITEM_WIDTH_PX = 250
MAX_GRID_INTERVALS = 6
# The dash patterns distinguish the series without color.
SERIES_STYLES = [("#2f6fde", "none"), ("#8a93a3", "2 4"), ("#d9822b", "8 4")]


def render_series(points, series_index):
    color, dash_pattern = SERIES_STYLES[series_index]
    coordinates = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    yield (
        f'<polyline points="{coordinates}" fill="none" stroke="{color}" stroke-width="2" '
        f'stroke-dasharray="{dash_pattern}"/>'
    )
    yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{color}"/>' for x, y in points)


def render_panel(title, triggers, series, left):
    max_value = max(1, *(value for values in series.values() for value in values))
    step = next(
        step
        for exponent in range(9)
        for step in (10**exponent, 2 * 10**exponent, 5 * 10**exponent)
        if max_value <= step * MAX_GRID_INTERVALS
    )
    axis_max = math.ceil(max_value / step) * step
    x_scale = (PLOT_WIDTH_PX - 2 * PLOT_PADDING_PX) / (triggers[-1] - triggers[0] or 1)
    x_positions = [left + PLOT_PADDING_PX + (trigger - triggers[0]) * x_scale for trigger in triggers]

    def compute_y(value):
        return BOTTOM_PX - value / axis_max * (BOTTOM_PX - TOP_PX)

    yield f'<text x="{left - 44}" y="28" style="font-weight:600">{escape(title)}</text>'
    for value in range(0, axis_max + 1, step):
        y = compute_y(value)
        yield f'<line x1="{left}" x2="{left + PLOT_WIDTH_PX}" y1="{y:.0f}" y2="{y:.0f}"/>'
        yield f'<text x="{left - 8}" y="{y + 4:.0f}" text-anchor="end">{value}%</text>'
    for x, trigger in zip(x_positions, triggers, strict=True):
        yield f'<text x="{x:.0f}" y="{BOTTOM_PX + 20}" text-anchor="middle">{trigger:,}</text>'
    center_x = left + PLOT_WIDTH_PX // 2
    yield f'<text x="{center_x}" y="{BOTTOM_PX + 40}" text-anchor="middle">Trigger (tokens)</text>'
    for index, values in enumerate(series.values()):
        yield from render_series(list(zip(x_positions, map(compute_y, values), strict=True)), index)


def render_line_charts(triggers, panels):
    """Render `panels`, which maps each title to `{series name: percentage at each of triggers}`."""
    width = PANEL_WIDTH_PX * len(panels)
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {HEIGHT_PX}" role="img">',
        f"<style>{STYLE}</style>",
        f'<rect class="back" width="{width}" height="{HEIGHT_PX}" rx="8"/>',
    ]
    for index, (title, series) in enumerate(panels.items()):
        elements += render_panel(title, triggers, series, LEFT_MARGIN_PX + index * PANEL_WIDTH_PX)
    for index, name in enumerate(series):
        x, y = LEFT_MARGIN_PX + index * LEGEND_ITEM_WIDTH_PX, HEIGHT_PX - 22
        elements += render_series([(x, y), (x + 36, y)], index)
        elements.append(f'<text x="{x + 48}" y="{y + 4}">{escape(name)}</text>')
    return "\n".join([*elements, "</svg>\n"])
