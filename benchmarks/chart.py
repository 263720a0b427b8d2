"""The README's chart. Its background is clear, and its colours read on light and dark pages alike."""

from benchmarks.goals import GOALS, judge

INK = "#737d8a"
GROUP_COLORS = ("#3b82f6", "#12a182", "#d9822b")
# A longer bar ends in an arrow, so that one outlier does not flatten the rest.
LONGEST_BAR = 6
# The chart's coordinates are points.
WIDTH, ROW, BAR, BASELINE = 620, 15, 9, 3.5
PEER_LEFT, BARS_LEFT, BARS_RIGHT = 165, 335, 575

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tilery",
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,
}


def draw(report, path):
    """The format follows the suffix. The same report always gives the same file."""
    from matplotlib import style
    from matplotlib.figure import Figure

    groups = {title: _bars(goals, report) for title, goals in GOALS.items()}
    height = ROW * (2.6 + sum(len(bars) + 1.5 for bars in groups.values() if bars))
    with style.context(_STYLE, after_reset=True):
        figure = Figure((WIDTH / 72, height / 72))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(height, 0))
        axes.set_axis_off()
        _fill(axes, groups, report.machine, height)
        figure.savefig(path, transparent=True, dpi=144, metadata={"Date": None, "Creator": None})


def _bars(goals, report):
    verdicts = (judge(goal, report) for goal in goals if goal.is_charted)
    return [verdict for verdict in verdicts if verdict.value is not None]


def _fill(axes, groups, machine, height):
    def text(x, y, words, **style):
        axes.text(x, y + BASELINE, words, **style)

    values = [verdict.value for bars in groups.values() for verdict in bars]
    scale = (BARS_RIGHT - BARS_LEFT) / min(max([2, *values]), LONGEST_BAR)
    y = 0.7 * ROW
    text(1, y, "Tilery's speed, as a multiple of the peer's", weight="bold", size=12)
    text(WIDTH - 1, y, f"{machine['processor']}, {machine['threads']} threads", ha="right", size=9)
    for (title, bars), color in zip(groups.items(), GROUP_COLORS, strict=True):
        if not bars:
            continue
        y += 1.5 * ROW
        text(1, y, title, weight="bold", color=color)
        for verdict in bars:
            y += ROW
            text(1, y, verdict.work)
            text(PEER_LEFT, y, verdict.peer.removeprefix("the "), size=9)
            end = BARS_LEFT + scale * min(verdict.value, LONGEST_BAR)
            tip = end + BAR / 2 * (verdict.value > LONGEST_BAR)
            top, bottom = y - BAR / 2, y + BAR / 2
            axes.fill([BARS_LEFT, end, tip, end, BARS_LEFT], [top, top, y, bottom, bottom], color=color, lw=0)
            text(max(tip, BARS_LEFT + scale) + 4, y, f"{verdict.value:.2f}", weight="bold")
    parity = BARS_LEFT + scale
    axes.plot([parity, parity], [2.4 * ROW, y + 0.7 * ROW], color=INK, lw=1, dashes=(3, 2))
    text(parity, height - 0.7 * ROW, "as fast as the peer", ha="center", size=9)
