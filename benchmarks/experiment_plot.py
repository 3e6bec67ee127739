"""python -m benchmarks.experiment_plot FOLDER: draws gpu-results.png from the gpu-results.json there."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

NAMES = {
    "uncontrolled_batch_variation": "batched differently",
    "capsule_pinned_replay": "replayed from its capsule",
}

folder = Path(sys.argv[1])
document = json.loads((folder / "gpu-results.json").read_text())
rows = [row for row in document["results"] if row["valid_comparisons"]]
figure = Figure(figsize=(7.5, 2.6), layout="constrained")
axes = figure.subplots()
for at, row in enumerate(rows):
    rate, low, high = (
        row[name] for name in ("sequence_divergence_rate_pct", "wilson_95_lower_pct", "wilson_95_upper_pct")
    )
    colour = "#1b7f5c" if "capsule" in row["condition"] else "#c2482b"
    axes.errorbar(rate, at, xerr=[[rate - low], [high - rate]], fmt="o", color=colour, capsize=4)
    axes.text(high + 2, at, f"{row['divergences']} of {row['valid_comparisons']}", va="center")
axes.set_yticks(range(len(rows)), [f"{row['mode'].capitalize()}, {NAMES[row['condition']]}" for row in rows])
axes.set(
    xlim=(-3, 116),
    ylim=(len(rows) - 0.5, -0.5),
    xticks=range(0, 101, 25),
    title=document["manifest"]["experiment_id"],
)
axes.set_xlabel("Outputs that diverge, % (Wilson 95 % interval)")
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(folder / "gpu-results.png", dpi=110)
