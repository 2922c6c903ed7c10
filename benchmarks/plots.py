"""The plots of compare.py. As a command, it draws them again from a results.json."""

import argparse
import json
import math
from pathlib import Path

from matplotlib.figure import Figure

STYLES = {
    "no destroy": ("#D55E00", "o", "stock: handles dropped, no destroy()"),
    "stock, held": ("#E69F00", "s", "stock: destroy(), handles held"),
    "stock, dropped": ("#999999", "^", "stock: destroy(), handles dropped"),
    "free_memory": ("#CC79A7", "x", "accelerate: free_memory()"),
    "full": ("#0072B2", "D", "destroy(full=True), handles held"),
}


def draw(summary, folder, only=None):
    title = f"{summary['size']} Llama, DeepSpeed {summary['versions']['deepspeed']}, {summary['hardware']}"
    setups = only or list(dict.fromkeys(result["setup"] for result in summary["results"]))
    columns = min(len(setups), 4)
    rows = math.ceil(len(setups) / columns)
    for draw_one, height in ((memory, 3.3), (speed, 2.8)):
        figure = Figure(figsize=(4.2 * max(columns, 2), height * rows), layout="constrained")
        for number, setup in enumerate(setups, 1):
            axes = figure.add_subplot(rows, columns, number)
            draw_one(axes, [result for result in summary["results"] if result["setup"] == setup])
            axes.set_title(setup.replace("zero", "ZeRO-").replace("-offload", " with offload"), fontsize=10)
            axes.spines[["top", "right"]].set_visible(False)
        if draw_one is memory:
            lines, labels = axes.get_legend_handles_labels()
            figure.legend(lines, labels, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
        figure.suptitle(title, fontsize=10)
        figure.savefig(Path(folder, f"{draw_one.__name__}.png"), dpi=100)


def memory(axes, results):
    for result in results:
        if result["method"] in STYLES:
            color, marker, label = STYLES[result["method"]]
            on_gpu = "allocated" in result["left"][0]
            left = [each["allocated"] + each["pinned"] if on_gpu else each["heap"] for each in result["left"]]
            cycles = range(len(left) + 1)
            axes.plot(
                cycles,
                [0, *(n / 2**30 for n in left)],
                color=color,
                marker=marker,
                label=label,
                **_emphasis(result["method"]),
            )
            axes.set(
                xticks=cycles,
                xlabel="trials",
                ylabel=f"GiB left {'on the GPU or pinned' if on_gpu else 'on the heap'}",
            )


def _emphasis(method):
    """Some lines lie on others."""
    return {"markersize": 11, "fillstyle": "none"} if method.startswith("stock") else {"markersize": 5}


def speed(axes, results):
    bars = axes.barh(
        [each["method"] for each in results], [1000 * each["seconds"] for each in results], color="#0072B2"
    )
    axes.bar_label(bars, [f" {each['trials_per_minute']:.1f} trials/min" for each in results], fontsize=8)
    axes.invert_yaxis()
    axes.margins(x=0.45)
    axes.set_xlabel("teardown, ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("setups", nargs="*", help="by default all")
    arguments = parser.parse_args()
    draw(json.loads((arguments.folder / "results.json").read_text()), arguments.folder, arguments.setups)


if __name__ == "__main__":
    main()
