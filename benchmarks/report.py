"""The tables and the chart."""

from statistics import median

OURS = "layerzero-ckpt"
# What, our case, the peer's case and name, and the most that our time or size may be as a share of the peer's.
TARGETS = [
    ("save until durable", "save", "save", "torch.save", 1 / 1.8),
    ("", "save", "save", "DCP", 1 / 1.8),
    ("", "save", "save", "raw direct write", 1.15),
    ("", "save", "save", "raw write, no byte twice", None),
    ("", "save", "save", "safetensors", None),
    ("pause of a background save", "pause", "pause", "memory copy", 1.25),
    ("", "pause", "pause", "DCP, reused stager", 1),
    ("", "pause", "pause", "DCP, writer process", 1),
    ("", "pause", "pause", "DCP", None),
    ("first pause", "first pause", "first pause", "DCP, reused stager", None),
    ("pause, small tensors", "small pause", "small pause", "DCP, reused stager", None),
    ("", "small pause", "small pause", "memory copy", None),
    ("load, cache cold", "cold", "cold", "torch.save", 1 / 1.5),
    ("", "cold", "cold", "DCP", 1 / 1.5),
    ("", "cold", "cold", "safetensors", None),
    ("load, cache warm", "warm", "warm", "DCP", 1),
    ("load on another layout, cold", "other", "cold", OURS, 1.5),
    ("", "other", "other", "DCP", 1),
    ("convert to a full checkpoint", "convert", "convert", "load and concatenate", 1 / 2),
    ("size on disk", "size", "size", "unique bytes", 1.02),
]


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)) + "\n"


def ratio(value, faster):
    return f"{1 / value:.2f}x faster" if faster and value <= 1 else f"{value:.3f}x"


def pair(ours, theirs):
    return f"{ours * 1e3:.0f} / {theirs * 1e3:.0f} ms" if ours < 0.1 else f"{ours:.2f} / {theirs:.2f} s"


def wording(most):
    return "no slower" if most == 1 else f"{1 / most:g}x faster" if most < 1 else f"within {most:g}x"


def targets(results):
    rows = []
    for what, case, peer_case, peer, most in TARGETS:
        faster = most is None or most <= 1
        name = {OURS: "the same layout", "torch.save": "torch.save + fsync" if case == "save" else "torch.load"}.get(
            peer, peer
        )
        row = [what, name, wording(most) if most else ""]
        for times in results.values():
            if (case, OURS) not in times:
                row.append("")
                continue
            ours, theirs = median(times[case, OURS]), median(times[peer_case, peer])
            figures = f"{ours / 1e6:.1f} / {theirs / 1e6:.1f} MB" if case == "size" else pair(ours, theirs)
            row.append(
                f"{figures}, {ratio(ours / theirs, faster)}{' **not met**' * bool(most and ours / theirs > most)}"
            )
        if any(row[3:]):
            rows.append(row)
    return table(
        ["", "against", "target", *(f"{world} rank{'s' * (world > 1)}: ours / theirs" for world in results)], rows
    )


def spread(seconds):
    ordered = sorted(seconds)
    return f"{median(ordered):.2f} s ({ordered[0]:.2f} to {ordered[-1]:.2f})"


def lost_time(results):
    columns = [(case, world) for case in ("lost", "small lost") for world in results]
    names = [name for case, name in results[1] if case == "lost"]
    rows = [[name, *(spread(results[world][case, name]) for case, world in columns)] for name in names]
    return table(["training time lost for each save", "1 rank", "2 ranks", "small tensors, 1 rank", "2 ranks"], rows)


def memory(times):
    cases = {"convert memory": "the checkpoint above", "huge memory": "one huge tensor"}
    rows = [
        [cases[case], name, f"{max(sizes) / 2**20:.0f} MiB"] for (case, name), sizes in times.items() if case in cases
    ]
    return table(["converting", "with", "peak memory above the imports"], rows)


def chart(results, path):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    cases = {"save": "save until durable", "pause": "pause of a background save", "cold": "load, cache cold"}
    figure, grid = pyplot.subplots(len(results), len(cases), figsize=(13, 4.6), layout="constrained")
    for (world, times), row in zip(results.items(), grid):
        for (case, title), axes in zip(cases.items(), row):
            bars = sorted(((median(t), name) for (c, name), t in times.items() if c == case), reverse=True)
            names = [name.replace("save", "load") if case == "cold" else name for _, name in bars]
            colours = ["#c0392b" if name == OURS else "#aab2b9" for name in names]
            axes.bar_label(axes.barh(names, [seconds for seconds, _ in bars], color=colours), fmt="%.2f s", padding=3)
            axes.set(title=f"{title}, {world} rank{'s' * (world > 1)}", xticks=[], xlim=(0, 1.2 * bars[0][0]))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)
