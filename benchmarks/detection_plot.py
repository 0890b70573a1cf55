"""Draws the paper's curve of sample size against accountability, beside the detection rates that were measured."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from airflow_amr.model.verdict import Policy

if TYPE_CHECKING:
    from benchmarks.detection import Measured

_COLOURS = {"map": "#0072b2", "combine": "#e69f00", "reduce": "#009e73"}


def plot(results: Sequence["Measured"], path: Path) -> None:
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    sizes, rates = figure.subplots(1, 2)

    accountabilities = 1 - np.geomspace(0.999, 0.0001, 400)
    for rate, shade in ((0.01, "0"), (0.02, "0.35"), (0.05, "0.55"), (0.1, "0.75")):
        needed = [Policy(each, rate).sample_size for each in accountabilities]
        sizes.plot(accountabilities, needed, color=shade, label=f"p = {rate}")
    default = (Policy().accountability, Policy().sample_size)
    sizes.plot(*default, "o", color="black")
    sizes.annotate(f"x = {default[1]} at P = {default[0]}", default, (-10, -3), textcoords="offset points", ha="right")
    sizes.set(title="The sample that a promise needs", xlabel="accountability P", ylabel="sample size x")
    sizes.legend(frameon=False, loc="upper left")

    rates.plot([0.45, 1], [0.45, 1], "--", color="0.5", linewidth=1, label="the promise")
    for stage, colour in _COLOURS.items():
        for in_burst, marker in ((False, "o"), (True, "s")):
            chosen = [
                each for each in results if (each.point.stage, each.point.misbehaviour == "burst") == (stage, in_burst)
            ]
            found = np.array([each.caught / each.audits for each in chosen])
            rates.errorbar(
                [each.point.bound for each in chosen],
                found,
                np.abs(np.array([each.interval for each in chosen]).T - found),
                fmt=marker,
                color=colour,
                markerfacecolor="white" if in_burst else colour,
                label=f"{stage}, {'one burst' if in_burst else 'scattered'}",
            )
    rates.set(
        title=f"Cheats caught in {results[0].audits:,} audits a point, with 99% intervals",
        xlabel="promised: 1 - (1 - p)$^x$",
        ylabel="measured",
    )
    rates.legend(frameon=False, loc="lower right")
    for axes in (sizes, rates):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
