"""The tables and the chart of docs/performance.md."""

from statistics import median
from typing import NamedTuple

OURS = "layerzero-ckpt"


class Comparison(NamedTuple):
    """One table: a case that was measured, and the methods whose times stand beside ours."""

    title: str
    case: str
    peers: tuple[str, ...]
    limits: tuple[str, ...] = ()  # methods that do only what no checkpoint can avoid


_PEERS = ("safetensors", "torch.save", "DCP", "torch-checkpointing")
_RAW_WRITES = ("raw direct write", "raw write, no byte twice")
COMPARISONS = (
    Comparison("save until durable", "save", _PEERS, _RAW_WRITES),
    Comparison(
        "pause of a background save", "pause", ("DCP, writer process", "DCP, reused stager", "DCP"), ("memory copy",)
    ),
    Comparison("first pause", "first pause", ("DCP, reused stager",)),
    Comparison("pause, small tensors", "small pause", ("DCP, reused stager",), ("memory copy",)),
    Comparison("load, cache cold", "cold", _PEERS, ("raw direct read",)),
    Comparison("load, cache warm", "warm", ("DCP", "torch-checkpointing")),
    Comparison("load on another layout, cold", "other", ("DCP",)),
    Comparison("convert to a full checkpoint", "convert", ("load and concatenate",), ("raw direct copy",)),
)


def table(header, rows):
    """Return a Markdown table."""
    lines = []
    for row in (header, ["---"] * len(header), *rows):
        cells = " | ".join(map(str, row))
        lines.append(f"| {cells} |\n")
    return "".join(lines)


def ranks(world):
    return "1 rank" if world == 1 else f"{world} ranks"


def duration(seconds):
    return f"{seconds * 1e3:.0f} ms" if seconds < 0.1 else f"{seconds:.2f} s"


def method_label(case, method):
    """Return a method's name in a table or the chart: what torch.save wrote, torch.load reads."""
    return "torch.load" if (case, method) == ("cold", "torch.save") else method


def time_cell(times, case, method):
    """Return a method's median time and, for another method than ours, that time as a multiple of ours."""
    seconds = median(times[case, method])
    if method == OURS:
        return duration(seconds)
    ratio = seconds / median(times[case, OURS])
    return f"{duration(seconds)} ({ratio:.2f}x)"


def comparison_table(comparison, results):
    case = comparison.case
    measured = {world: times for world, times in results.items() if (case, OURS) in times}
    rows = []
    for method in (OURS, *comparison.peers, *comparison.limits):
        label = method_label(case, method)
        if method in comparison.limits:
            label = f"limit: {label}"
        rows.append([label, *(time_cell(times, case, method) for times in measured.values())])
    return table([comparison.title, *map(ranks, measured)], rows)


def comparisons(results):
    """Return a table for each comparison that was measured. `results` maps a number of ranks to its times."""
    measured = [comparison for comparison in COMPARISONS if (comparison.case, OURS) in results[1]]
    return "\n".join(comparison_table(comparison, results) for comparison in measured)


def sizes(results):
    rows = []
    for label, method in ((OURS, OURS), ("limit: unique bytes", "unique bytes")):
        rows.append([label, *(f"{times['size', method][0] / 1e6:.1f} MB" for times in results.values())])
    return table(["size on disk", *map(ranks, results)], rows)


def spread(seconds):
    ordered = sorted(seconds)
    return f"{median(ordered):.2f} s ({ordered[0]:.2f} to {ordered[-1]:.2f})"


def lost_time(results):
    columns = [(case, world) for case in ("lost", "small lost") for world in results]
    names = [name for case, name in results[1] if case == "lost"]
    rows = []
    for name in names:
        cells = [spread(results[world][case, name]) for case, world in columns]
        rows.append([name, *cells])
    return table(["training time lost for each save", "1 rank", "2 ranks", "small tensors, 1 rank", "2 ranks"], rows)


def memory(times):
    cases = {"convert memory": "the checkpoint above", "huge memory": "one huge tensor"}
    rows = []
    for (case, name), peaks in times.items():
        if case in cases:
            rows.append([cases[case], name, f"{max(peaks) / 2**20:.0f} MiB"])
    return table(["converting", "with", "peak memory above the imports"], rows)


def chart(results, path):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    cases = {"save": "save until durable", "pause": "pause of a background save", "cold": "load, cache cold"}
    figure, grid = pyplot.subplots(len(results), len(cases), figsize=(13, 4.6), layout="constrained")
    for (world, times), row in zip(results.items(), grid):
        for (case, title), axes in zip(cases.items(), row):
            draw_bars(axes, times, case, f"{title}, {ranks(world)}")
    figure.savefig(path, dpi=90)


def draw_bars(axes, times, case, title):
    """Draw a bar for each method's median time in one case, with the fastest at the top."""
    medians = {name: median(seconds) for (own_case, name), seconds in times.items() if own_case == case}
    names = sorted(medians, key=medians.get, reverse=True)
    labels = [method_label(case, name) for name in names]
    colours = ["#c0392b" if name == OURS else "#aab2b9" for name in names]
    bars = axes.barh(labels, [medians[name] for name in names], color=colours)
    axes.bar_label(bars, fmt="%.2f s", padding=3)
    axes.set(title=title, xticks=[], xlim=(0, 1.2 * max(medians.values())))
    axes.spines[["top", "right", "bottom"]].set_visible(False)
