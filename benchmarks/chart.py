"""Draws the times of the first three benchmarks, and the bytes that each tool stored."""

from matplotlib.figure import Figure

MEASURES = {
    "save": ("seconds to save", "%.3f"),
    "restore": ("seconds to restore", "%.3f"),
    "stored": ("MiB stored", "%.1f"),
}


def draw(times, path):
    times = times[:3]
    figure = Figure(figsize=(4.6 * len(times), 2.7 * len(MEASURES)), layout="constrained")
    axes = figure.subplots(len(MEASURES), len(times), squeeze=False)
    for column, each in enumerate(times):
        for row, (measure, (title, number_format)) in enumerate(MEASURES.items()):
            plot, values = axes[row, column], each[measure]
            bars = plot.barh(list(values), list(values.values()), color=list(map(_color, values)))
            plot.bar_label(bars, fmt=number_format, padding=3)
            plot.set_title(f"{each['work']}\n{title}", fontsize=10, loc="right")
            plot.invert_yaxis()
            plot.set_xticks([])
            plot.margins(x=0.25)
            plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)


def _color(peer):
    if "jaxckpt" in peer:
        return "#1f6fb5"
    return "#dddddd" if "bare" in peer else "#999999"
