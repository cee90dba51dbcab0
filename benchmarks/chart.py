"""Renders ratios as an SVG bar chart with a logarithmic scale."""

import math
from html import escape

LEFT_MARGIN_PX = 400
DECADE_WIDTH_PX = 170
ROW_HEIGHT_PX = 24
TOP_MARGIN_PX = 56
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2430 } .back { fill: #fff } line { stroke: #d5d9e0 }
.better { fill: #2f6fde } .worse { fill: #d9822b }
@media (prefers-color-scheme: dark) {
  text { fill: #e3e7ee } .back { fill: #14171d } line { stroke: #39404d }
}
"""


def render_ratio_chart(ratios):
    width = LEFT_MARGIN_PX + DECADE_WIDTH_PX * 2 + 120
    height = TOP_MARGIN_PX + ROW_HEIGHT_PX * len(ratios) + 16
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img">',
        f"<style>{STYLE}</style>",
        f'<rect class="back" width="{width}" height="{height}" rx="8"/>',
        '<text x="16" y="24" style="font-weight:600">How many times less than LiteLLM (log scale)</text>',
    ]
    for power in range(3):
        x = LEFT_MARGIN_PX + power * DECADE_WIDTH_PX
        elements.append(f'<line x1="{x}" x2="{x}" y1="{TOP_MARGIN_PX - 6}" y2="{height - 12}"/>')
        elements.append(f'<text x="{x}" y="{TOP_MARGIN_PX - 12}" text-anchor="middle">{10**power}×</text>')
    for row_index, (name, ratio) in enumerate(ratios.items()):
        y = TOP_MARGIN_PX + row_index * ROW_HEIGHT_PX
        bar_width = math.log10(ratio) * DECADE_WIDTH_PX
        css_class = "better" if ratio >= 1 else "worse"
        label = escape(name.partition(" (")[0])
        elements += [
            f'<text x="16" y="{y + 13}">{label}</text>',
            f'<rect class="{css_class}" x="{LEFT_MARGIN_PX + min(0, bar_width):.0f}" y="{y}" '
            f'width="{abs(bar_width):.0f}" height="16" rx="2"/>',
            f'<text x="{LEFT_MARGIN_PX + max(0, bar_width) + 6:.0f}" y="{y + 13}">{ratio:.1f}×</text>',
        ]
    return "\n".join([*elements, "</svg>\n"])
