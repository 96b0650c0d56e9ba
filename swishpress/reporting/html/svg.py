"""Render matplotlib figures as inline SVG whose colors are the page's CSS variables, so they follow its theme."""

import io
import math
import threading
from collections.abc import Callable
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, MaxNLocator, NullLocator

SERIES_COLOR_NAMES = ("accent", "warning", "success", "error", "violet", "muted")
# matplotlib needs literal colors. `render_svg` replaces each of these placeholders by the CSS variable of its name.
COLORS = {name: f"#0102{index:02x}" for index, name in enumerate((*SERIES_COLOR_NAMES, "text", "border"))}
_RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": COLORS["muted"],
    "axes.labelcolor": COLORS["text"],
    "grid.color": COLORS["border"],
    "grid.linewidth": 0.5,
    "text.color": COLORS["text"],
    "xtick.color": COLORS["muted"],
    "ytick.color": COLORS["muted"],
}
# Small enough that the text is legible when the figure is scaled to a phone's width.
_FIGURE_SIZE_INCHES = (4.2, 2.8)
# With more ticks, their labels could overlap.
_MAX_TICK_COUNT = 5
# matplotlib's rcParams are global, and the service renders pages in several threads.
_RC_PARAMS_LOCK = threading.Lock()


def render_svg(draw_axes: Callable[[Axes], None]) -> Markup:
    """`draw_axes` must not draw user-supplied text: the font may lack its glyphs, and its length is unbounded."""
    buffer = io.StringIO()
    with _RC_PARAMS_LOCK, matplotlib.rc_context(_RC_PARAMS):
        figure = Figure(figsize=_FIGURE_SIZE_INCHES, layout="constrained")
        draw_axes(figure.subplots())
        empty_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(buffer, format="svg", transparent=True, metadata=empty_metadata)
    document = buffer.getvalue()
    svg = document[document.index("<svg") :]
    for name, placeholder in COLORS.items():
        svg = svg.replace(placeholder, f"var(--{name})")
    return Markup(svg)


def format_si_number(value: float) -> str:
    for scale, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if scale <= abs(value) < 1000 * scale:
            return f"{value / scale:.6g}{suffix}"
    # Adding 0.0 turns -0.0 into 0.0.
    return f"{value + 0.0:.6g}"


def format_percent(value: float) -> str:
    """Format a ratio as a percentage, or as a factor from 10 up."""
    return f"{format_si_number(value)}x" if value >= 10 else f"{format_si_number(100 * value)}%"


def format_ticks(
    axis: Axis, formatter: Callable[[float], str] = format_si_number, *, integers_only: bool = False
) -> None:
    """Put a few major ticks on `axis`, and label them with `formatter`."""
    axis.set_major_formatter(lambda value, _: formatter(value))
    axis.set_minor_locator(NullLocator())
    if axis.get_scale() == "linear":
        axis.set_major_locator(MaxNLocator(_MAX_TICK_COUNT - 1, steps=[1, 2, 5, 10], integer=integers_only))
    else:
        axis.set_major_locator(FixedLocator(_compute_log_ticks(*axis.get_view_interval())))


def _compute_log_ticks(lower: float, upper: float) -> list[float]:
    """Return ticks for a log axis, or for a symlog axis if `lower <= 0`, which is linear below 1."""
    min_exponent = math.floor(math.log10(lower)) if lower > 0 else 0
    exponents = range(min_exponent, math.ceil(math.log10(upper)) + 1)
    for mantissas in ((1, 2, 5), (1, 3), (1,)):
        values = [mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas]
        ticks = [value for value in values if lower <= value <= upper]
        if len(ticks) <= _MAX_TICK_COUNT:
            break
    stride = math.ceil(len(ticks) / _MAX_TICK_COUNT)
    return [0.0, *ticks[::stride]] if lower <= 0 else ticks[::stride]
