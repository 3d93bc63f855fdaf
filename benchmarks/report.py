"""The chart of memory against speed."""

from pathlib import Path

from benchmarks.contenders import OURS, STOCK
from benchmarks.measure import Tables


def chart(tables: Tables, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, NullFormatter

    replay = [row for row in tables["MsPacman replay"] if row["buffer"] != "plain copy"]
    stock = next(row["bytes a transition"] for row in replay if row["buffer"] == STOCK)
    ocean = [row for row in tables["Ocean, random policy"] if "bytes an obs" in row]
    panels = {
        ("SB3 replay, MsPacman", "speed of sample(32), times stock"): [
            (
                row["buffer"],
                stock / row["bytes a transition"],
                row["sample(32)"],
                OURS in row["buffer"],
            )
            for row in replay
        ],
        ("PuffeRL rollouts with puffer-ext, Ocean", "speed of write plus read, times dense"): [
            (row["env"], row["memory"], row["speed"], True) for row in ocean
        ],
    }
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    for axes, ((title, speed), points) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.set(title=title, xlabel="times less memory", ylabel=speed, xscale="log", yscale="log")
        axes.axhline(1, color="0.75", linewidth=1, zorder=0)
        axes.margins(x=0.25, y=0.12)
        for name, memory, pace, ours in points:
            axes.scatter(memory, pace, color="#0b6bcb" if ours else "0.45")
            crowded = any(1 < x / memory < 2 and 0.96 < y / pace < 1.04 for _, x, y, _ in points)
            offset, side = ((-6, -3), "right") if crowded else ((6, -3), "left")
            axes.annotate(
                name, (memory, pace), offset, textcoords="offset points", fontsize=8, ha=side
            )
        axes.yaxis.get_major_locator().set_params(subs=(1, 2, 3, 5))  # type: ignore[call-arg]
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FormatStrFormatter("%g"))
            axis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
