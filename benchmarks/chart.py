"""Throughput as a share of the ceiling, drawn for a terminal or as SVG.

Shares are what can be compared across rows, since each row takes turns with a ceiling of its own.
"""

from html import escape

from benchmarks.results import figure

TITLE = "Throughput as a share of the ceiling, a sidecar that stores nothing"
COLOURS = {"chain": "#1f6feb", "fan-out": "#d97706"}


def bars_of(results):
    """A contender that is in several rows is drawn from the first."""
    bars = {}
    for result in results.values():
        for bar in result.bars:
            bars.setdefault((bar.contender, bar.shape), bar)
    return list(bars.values())


def as_text(bars, width=36):
    unit, lines = _unit(bars, width), [TITLE, ""]
    margin = max(len(bar.contender) for bar in bars)
    for name, bar in _named(bars):
        blocks = "█" * round(bar.share * unit)
        lines.append(f"{name:<{margin}}  {bar.shape:<7}  {blocks:<{width}}  {_label(bar)}")
    return "\n".join(lines)


def as_svg(bars, caption):
    left, top, y = 210, 44, 44
    unit, parts = _unit(bars, 400), []
    for name, bar in _named(bars):
        y += 26 if name else 16
        length = bar.share * unit
        if name:
            parts.append(text(left - 10, y + 19, name, 'text-anchor="end"'))
        parts.append(box(left, y, length, COLOURS[bar.shape]))
        parts.append(text(left + unit + 10 + max(0, length - unit), y + 11, _label(bar)))
    for number, (shape, colour) in enumerate(COLOURS.items()):
        x = left + 90 * number
        parts += [box(x, top - 4, 14, colour), text(x + 20, top + 7, shape)]
    parts.append(f'<path d="M{left + unit:.1f} {top + 16}V{y + 22}" stroke="#59636e"/>')
    parts.append(text(left + unit, top + 7, "ceiling", 'text-anchor="middle"'))
    return document(TITLE, 740, y + 56, parts, caption)


def document(title, width, height, parts, caption):
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img" '
            'font-family="sans-serif" font-size="12" fill="#1f2328">',
            f"<title>{title}</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            text(16, 24, title, 'font-size="15" font-weight="bold"'),
            *parts,
            text(16, height - 14, caption, 'fill="#59636e"'),
            "</svg>\n",
        ]
    )


def _unit(bars, width):
    """The length of the ceiling, which a library with no network hop may pass."""
    return width / max(1, *(bar.share for bar in bars))


def _named(bars):
    """Each bar, with its contender's name if it is that one's first."""
    for before, bar in zip([None, *bars], bars, strict=False):
        yield "" if before and before.contender == bar.contender else bar.contender, bar


def _label(bar):
    return f"{bar.share:.2f} ({figure(bar.per_second)}/s)"


def box(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="14" fill="{colour}"/>'


def text(x, y, words, attributes=""):
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(words)}</text>'
