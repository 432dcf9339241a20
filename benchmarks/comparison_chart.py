"""The comparison rows as SVG: a panel for each figure, and in it a bar for each contender."""

from benchmarks.chart import box, document, text
from benchmarks.results import figure
from benchmarks.rows.comparison import DAPRD, PERDURE, ROWS
from benchmarks.rows.throughput import ALONE, LATENCY, RATE, SIDECAR_CPU

TITLE = "One sidecar, through the Go SDK"
PANELS = (
    ("Chains a second", "more", "chain", RATE),
    ("Fan-outs a second", "more", "fan-out", RATE),
    ("Sidecar CPU a chain, ms", "less", "chain", SIDECAR_CPU),
    ("One chain alone, ms", "less", ALONE, LATENCY),
)
COLOURS, REVISION_COLOUR = {PERDURE: "#1f6feb", DAPRD: "#d97706"}, "#8c959f"
LEFT, TOP, PANEL_WIDTH, LONGEST_BAR, LINE = 190, 104, 190, 135, 17


def figures_of(results):
    """By setup and contender, then by load and column."""
    setups = {}
    for row, result in results.items():
        for line, columns in result.figures.items() if row in ROWS else ():
            contender, load = line.split(", ")
            found = setups.setdefault(ROWS[row].title, {}).setdefault(contender, {})
            found.update({(load, column): value for column, value in columns.items()})
    return setups


def as_svg(setups, caption):
    lines, parts, y = [], [], TOP
    for title, contenders in setups.items():
        middle = y + LINE * len(contenders) / 2
        parts.append(text(LEFT - 10, middle + 3, title, 'text-anchor="end"'))
        for contender, figures in contenders.items():
            lines.append((y, contender, figures))
            y += LINE
        y += 14
    for number, contender in enumerate(dict.fromkeys(name for _, name, _ in lines)):
        x = LEFT + 100 * number
        parts += [box(x, 38, 14, _colour(contender)), text(x + 20, 49, contender)]
    for number, panel in enumerate(PANELS):
        parts += _panel(LEFT + PANEL_WIDTH * number, lines, *panel)
    return document(TITLE, LEFT + PANEL_WIDTH * len(PANELS), y + 30, parts, caption)


def _panel(x, lines, heading, better, load, column):
    yield text(x, TOP - 26, heading, 'font-weight="bold"')
    yield text(x, TOP - 11, f"{better} is better", 'fill="#59636e"')
    bars = [(y, name, found[load, column]) for y, name, found in lines if (load, column) in found]
    for y, contender, value in bars:
        length = value / max(each for *_, each in bars) * LONGEST_BAR
        yield box(x, y, length, _colour(contender))
        yield text(x + length + 5, y + 11, figure(value))


def _colour(contender):
    return COLOURS.get(contender, REVISION_COLOUR)
