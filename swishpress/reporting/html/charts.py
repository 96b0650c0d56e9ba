"""The page's charts. Each `plot_*` function returns a list, which is empty if the report has too little to plot."""

from dataclasses import dataclass, field

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

from swishpress.api.report import OutputSample, Report
from swishpress.reporting import text
from swishpress.reporting.html.candidates import compute_limit_usage, get_cost_field, get_tolerance_labels, is_passing
from swishpress.reporting.html.svg import COLORS, SERIES_COLOR_NAMES, format_percent, format_ticks, render_svg

_COST_AXIS_LABELS = {
    "multiplications": "multiplications per row",
    "bytes": "bytes",
    "median_ms": "latency, ms per call",
}
# An axis is logarithmic if its values span more than this factor.
_LOG_SCALE_RATIO = 8
_MIN_CURVE_POINT_COUNT = 3


@dataclass(frozen=True)
class LegendEntry:
    symbol: str
    color_name: str
    label: str


@dataclass(frozen=True)
class Chart:
    """`legend` is rendered as HTML below the SVG, since it may contain user-supplied names."""

    title: str
    note: str
    svg: Markup
    legend: list[LegendEntry] = field(default_factory=list)


@dataclass(frozen=True)
class _ScatterSeries:
    """`marker` is the matplotlib marker that looks like `legend_entry.symbol`."""

    legend_entry: LegendEntry
    marker: str
    marker_size: float
    points: list[tuple[float, float]] = field(default_factory=list)


def plot_outputs(report: Report) -> list[Chart]:
    """Plot the compressed model's output against the original's, for each output that is not constant."""
    label = text.get_model_label(report)
    return [_plot_output(sample, label) for sample in report.outputs if len(set(sample.original)) > 1]


def _plot_output(sample: OutputSample, label: str) -> Chart:
    def draw_axes(axes: Axes) -> None:
        value_range = [min(sample.original), max(sample.original)]
        axes.plot(value_range, value_range, color=COLORS["muted"], linewidth=0.8)
        axes.plot(sample.original, sample.compressed, "o", color=COLORS["accent"], markersize=3, alpha=0.6, mew=0)
        axes.set(xlabel="original", ylabel=label)
        format_ticks(axes.xaxis)
        format_ticks(axes.yaxis)

    max_difference = text.format_number(np.abs(np.subtract(sample.compressed, sample.original)).max())
    note = f"{len(sample.original):,} test rows, at most {max_difference} from the line."
    return Chart(f"Output {sample.name}", note, render_svg(draw_axes))


def _build_frontier_series(report: Report) -> list[_ScatterSeries]:
    """Return the series that have points, in drawing order. A point is a cost and a fraction of a limit."""
    cost_field = get_cost_field(report)
    labels = get_tolerance_labels(report)
    passing = _ScatterSeries(LegendEntry("●", "accent", labels.passing), "o", 4.5)
    failing = _ScatterSeries(LegendEntry("✕", "error", labels.failing), "x", 5)
    delivered = _ScatterSeries(LegendEntry("★", "success", "delivered"), "*", 12)
    original = _ScatterSeries(LegendEntry("■", "muted", "original"), "s", 6)

    original_costs = report.get_served_latency(report.original) if cost_field == "median_ms" else report.original
    original.points.append((getattr(original_costs, cost_field), 0.0))
    for candidate in report.candidates:
        if candidate.steering_tolerance >= text.NON_FINITE_THRESHOLD:
            continue
        limit_usage, _ = compute_limit_usage(report, candidate)
        point = (getattr(candidate, cost_field), limit_usage)
        if candidate.delivered:
            delivered.points.append(point)
        elif is_passing(report, candidate):
            passing.points.append(point)
        else:
            failing.points.append(point)
    return [series for series in (passing, failing, delivered, original) if series.points]


def plot_frontier(report: Report) -> list[Chart]:
    """Plot each candidate's loss of quality against its cost."""
    cost_field = get_cost_field(report)
    candidate_costs = {
        getattr(candidate, cost_field)
        for candidate in report.candidates
        if candidate.steering_tolerance < text.NON_FINITE_THRESHOLD
    }
    if len(candidate_costs) < 2:
        return []
    labels = get_tolerance_labels(report)
    all_series = _build_frontier_series(report)

    def draw_axes(axes: Axes) -> None:
        costs, loss_ratios = np.concatenate([series.points for series in all_series]).T
        if costs.max() > _LOG_SCALE_RATIO * costs.min():
            axes.set_xscale("log")
        if loss_ratios.max() > _LOG_SCALE_RATIO:
            axes.set_yscale("symlog", linthresh=1)
            y_max = 2 * loss_ratios.max()
        else:
            y_max = 1.15 * max(1, loss_ratios.max())
        axes.axhline(1, color=COLORS["muted"], linestyle="--", linewidth=1)
        for series in all_series:
            color = COLORS[series.legend_entry.color_name]
            axes.plot(*zip(*series.points, strict=True), series.marker, color=color, markersize=series.marker_size)
        axes.set(xlabel=_COST_AXIS_LABELS[cost_field], ylabel=labels.ratio, ylim=(-0.06 * min(y_max, 3), y_max))
        format_ticks(axes.xaxis)
        format_ticks(axes.yaxis, format_percent)

    if report.has_derived_tolerance:
        note = "On the validation rows. No tolerance was set."
    else:
        note = "Each point is a row of the table below."
    legend = [*(series.legend_entry for series in all_series), LegendEntry("╌", "muted", labels.threshold)]
    return [Chart("Quality against cost", note, render_svg(draw_axes), legend)]


def plot_latency(report: Report) -> list[Chart]:
    """Plot the delivered model's latency relative to the original's, at each batch size."""
    latencies = [latency for latency in report.compressed.latency if latency.speedup]
    if report.verdict == "missed" or len(latencies) < 2:
        return []
    if all(latency.verdict == "no_difference" for latency in latencies):
        return []

    def draw_axes(axes: Axes) -> None:
        ratios = [1 / latency.speedup for latency in latencies if latency.speedup]
        colors = [COLORS["error" if latency.verdict == "slower" else "accent"] for latency in latencies]
        axes.bar([f"{latency.batch_size:,}" for latency in latencies], ratios, width=0.5, color=colors)
        axes.axhline(1, color=COLORS["muted"], linestyle="--", linewidth=1)
        axes.set(xlabel="batch size", ylabel="relative latency", ylim=(0, 1.1 * max(1, *ratios)))
        axes.xaxis.grid(False)
        format_ticks(axes.yaxis, format_percent)

    note = "One call on the CPU. The dashed line is the original."
    return [Chart("Latency by batch size", note, render_svg(draw_axes))]


def plot_spectra(report: Report) -> list[Chart]:
    """Plot the truncation error against the rank, for the largest factorized layers."""
    # The spectrum is computed on the original layer, so it does not describe a layer that was also pruned.
    unpruned_layers = [
        layer for layer in report.layers if (layer.kept_inputs, layer.kept_outputs) == (layer.inputs, layer.outputs)
    ]
    layers = [layer for layer in unpruned_layers if layer.rank and len(layer.spectrum) >= _MIN_CURVE_POINT_COUNT]
    if not layers:
        return []
    layers.sort(key=lambda layer: -layer.original_multiplications)
    layers_by_color = dict(zip(SERIES_COLOR_NAMES, layers, strict=False))

    def draw_axes(axes: Axes) -> None:
        for color_name, layer in layers_by_color.items():
            ranks, errors = np.transpose(layer.spectrum).clip(1e-6)
            axes.semilogy(ranks, errors, color=COLORS[color_name], linewidth=1.2)
            selected_rank = layer.rank or 0
            selected_error = 10 ** np.interp(selected_rank, ranks, np.log10(errors))
            axes.plot(selected_rank, selected_error, "o", color=COLORS[color_name])
        axes.set(xlabel="rank", ylabel="relative error of the layer")
        axes.set_ylim(bottom=min(axes.get_ylim()[0], 0.1))
        format_ticks(axes.xaxis, integers_only=True)
        format_ticks(axes.yaxis, format_percent)

    note = "The dot is the selected rank."
    if len(layers_by_color) < len(layers):
        note += f" These are the {len(layers_by_color)} largest of {len(layers):,} factorized layers."
    legend = [LegendEntry("━", color_name, layer.name) for color_name, layer in layers_by_color.items()]
    return [Chart("Truncation error by rank", note, render_svg(draw_axes), legend)]


def plot_training_curve(report: Report) -> list[Chart]:
    """Plot the chosen candidate's distance from the original during fine-tuning."""
    tuning = report.chosen.tuning
    if not tuning.kept_step or len(tuning.curve) < _MIN_CURVE_POINT_COUNT:
        return []
    steps, distances = np.transpose(tuning.curve)

    def draw_axes(axes: Axes) -> None:
        axes.plot(steps, distances, color=COLORS["accent"], linewidth=1.2)
        axes.plot(tuning.kept_step, tuning.distance_after, "o", color=COLORS["accent"])
        if distances.max() > _LOG_SCALE_RATIO * distances.min() > 0:
            axes.set_yscale("log")
        else:
            axes.set_ylim(bottom=0)
        axes.set(xlabel="optimizer step", ylabel="distance, std. dev.")
        format_ticks(axes.xaxis, integers_only=True)
        format_ticks(axes.yaxis)

    note = "RMS distance from the original's outputs. The dot is the step whose weights were kept."
    return [Chart("Fine-tuning", note, render_svg(draw_axes))]
