"""Markdown tables, and plots where matplotlib is installed."""

from importlib.util import find_spec


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def mebibytes(count):
    return f"{count / 2**20:,.{0 if count >= 10 << 20 else 2}f}"


def bars(label, series):
    """A panel from {legend: {workload: ratio}}, with a line at 1."""

    def draw(axes):
        workloads = list(dict.fromkeys(workload for ratios in series.values() for workload in ratios))
        height = 0.8 / len(series)
        for i, (legend, ratios) in enumerate(series.items()):
            places = [workloads.index(workload) + (i + 0.5) * height - 0.4 for workload in ratios]
            axes.bar_label(axes.barh(places, ratios.values(), height, label=legend), fmt=" %.2f", fontsize=7)
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set(
            yticks=range(len(workloads)),
            yticklabels=workloads,
            xlabel=label,
            ylim=(len(workloads) - 0.4, -0.6),
        )
        axes.margins(x=0.1)

    return draw


def curves(x_label, y_label, series):
    """A panel from {legend: {x: y}}, on logarithmic axes."""

    def draw(axes):
        for legend, points in series.items():
            axes.loglog(*zip(*sorted(points.items()), strict=True), marker="o", label=legend)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.3)

    return draw


def plot(path, title, panels, height):
    if not find_spec("matplotlib"):
        print(f"{path} is not drawn: pip install matplotlib")
        return
    from matplotlib.figure import Figure

    figure = Figure((6 * len(panels), height), layout="constrained")
    for axes, draw in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw(axes)
        axes.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=100)
