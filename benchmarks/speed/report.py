"""Turns runs into a table of medians and a plot."""

from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.speed.workloads import WORKLOADS

_RIVALS = {"hadoop-local": "Hadoop local", "pipeline": "Pipeline", "mrjob": "mrjob"}
_MEASURES = ("seconds", "peak_bytes", "program_seconds", "kept_bytes", "input_bytes")


def _medians(runs: list[dict]) -> dict[tuple[str, int], dict[str, dict[str, float]]]:
    grouped = defaultdict(lambda: defaultdict(list))
    for run in sorted(runs, key=lambda run: (run["size"], list(WORKLOADS).index(run["workload"]))):
        grouped[run["workload"], run["size"]][run["peer"]].append(run)
    return {
        case: {peer: {name: median(run[name] for run in each) for name in _MEASURES} for peer, each in peers.items()}
        for case, peers in grouped.items()
    }


def _against(peers: dict, ours: str, theirs: str) -> str:
    if not {ours, theirs} <= peers.keys():
        return ""
    return f"{peers[theirs]['seconds']:.1f} ({peers[theirs]['seconds'] / peers[ours]['seconds']:.2f}x)"


def _row(workload: str, size: int, peers: dict) -> list[str]:
    ours, plain, pipeline = peers["amr"], peers.get("amr-unaudited"), peers.get("pipeline")
    return [
        workload,
        f"{size / 10**6:g}",
        f"**{ours['seconds']:.1f}**",
        *(_against(peers, "amr", rival) for rival in _RIVALS),
        f"{pipeline['program_seconds'] / 2:.1f}" if pipeline else "",
        f"{ours['seconds'] / plain['seconds'] - 1:+.0%}" if plain else "",
        f"{ours['peak_bytes'] / 10**6:.0f}",
        f"{ours['kept_bytes'] / ours['input_bytes']:.1%}",
    ]


def table(runs: list[dict]) -> str:
    cases = _medians(runs)
    heads = ["Workload", "MB", "amr", *_RIVALS.values(), "Floor", "Audit's cost", "Peak MB", "Kept"]
    local = [_row(*case, peers) for case, peers in cases.items() if "amr" in peers]
    on_yarn = [
        [
            workload,
            f"{size / 10**6:g}",
            f"**{peers['amr-yarn']['seconds']:.1f}**",
            _against(peers, "amr-yarn", "hadoop-yarn"),
        ]
        for (workload, size), peers in cases.items()
        if "amr-yarn" in peers
    ]
    tables = [(heads, local), (["Workload", "MB", "amr on YARN", "Hadoop on YARN"], on_yarn)]
    return "\n\n".join(
        "\n".join(f"| {' | '.join(row)} |" for row in (names, ["---", *["--:"] * (len(names) - 1)], *rows))
        for names, rows in tables
        if rows
    )


def plot(runs: list[dict], path: Path) -> None:
    from matplotlib import pyplot

    cases = {case: peers for case, peers in _medians(runs).items() if {"amr", "hadoop-local"} <= peers.keys()}
    sizes = sorted({size for _, size in cases if size >= 10**6})
    figure, axes = pyplot.subplots(1, len(sizes), figsize=(4.6 * len(sizes), 4.2), squeeze=False, layout="constrained")
    bars = {
        "amr": ("airflow-amr, audited and traced", "#017cee"),
        "hadoop-local": ("Hadoop Streaming, local runner", "#a8a8a8"),
    }
    for axis, size in zip(axes[0], sizes, strict=True):
        names = [workload for workload, each in cases if each == size]
        for shift, (peer, (label, colour)) in zip((-0.2, 0.2), bars.items(), strict=True):
            seconds = [cases[name, size][peer]["seconds"] for name in names]
            drawn = axis.barh([row + shift for row in range(len(names))], seconds, 0.4, color=colour, label=label)
            axis.bar_label(drawn, fmt="%.1f", padding=2, fontsize=8)
        axis.set(yticks=range(len(names)), yticklabels=names, title=f"{size / 10**6:g} MB", xlabel="seconds")
        axis.invert_yaxis()
        axis.margins(x=0.12)
        axis.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
