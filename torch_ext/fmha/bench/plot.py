"""A run's speed-ups, and its decodes beside the memory's bandwidth, as bar charts."""

from collections.abc import Callable, Sequence
from io import BytesIO

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .measure import Result, Timing
from .report import Report


def draw(report: Report) -> Figure:
    decodes = [r for r in report.results if max(r.workload.q_lens) == 1]
    counts = [len(results) for results in (report.results, decodes) if results]
    figure = Figure(figsize=(max(8, 1.3 * sum(counts)), 4.5), layout="constrained")
    figure.suptitle(f"{report.machine}\n{report.setting}", fontsize="medium")
    speedups, *rest = figure.subplots(1, len(counts), width_ratios=counts, squeeze=False)[0]
    colours = {name: f"C{index}" for index, name in enumerate(["fmha", *report.peer_names])}

    of_peers = {name: colours[name] for name in report.peer_names}
    _bars(speedups, report.results, of_peers, lambda result, timing: timing.seconds / result.ours.seconds)
    speedups.axhline(1, color="black", linewidth=0.8)
    speedups.set_ylabel("fmha's speed-up over each peer")
    for axes in rest:
        _bars(
            axes, decodes, colours, lambda result, timing: result.workload.least_bytes / timing.seconds / 1e9
        )
        axes.axhline(report.ceilings.memory_bytes / 1e9, color="gray", linestyle="--", label="memory ceiling")
        axes.set_ylabel("GB/s in a decode")
    figure.legend(*figure.axes[-1].get_legend_handles_labels(), loc="outside right center")
    return figure


def image(report: Report, file_format: str) -> bytes:
    draw(report).savefig(file := BytesIO(), format=file_format)
    return file.getvalue()


def _bars(
    axes: Axes, results: Sequence[Result], colours: dict[str, str], height: Callable[[Result, Timing], float]
) -> None:
    width = 0.8 / max(len(colours), 1)
    for column, (name, colour) in enumerate(colours.items()):
        bars = {
            index - 0.4 + (column + 0.5) * width: height(result, timing)
            for index, result in enumerate(results)
            for timing in (result.ours, *result.peers)
            if timing.peer == name
        }
        drawn = axes.bar(list(bars), list(bars.values()), width, label=name, color=colour)
        axes.bar_label(
            drawn,
            fmt="%.3g" if max(bars.values(), default=0) < 100 else "%.0f",
            fontsize="x-small",
            rotation=90,
            padding=2,
        )
    axes.set_xticks(range(len(results)), [result.workload.name for result in results])
    axes.margins(y=0.1)
