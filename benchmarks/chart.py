"""Draws how far wgvk is ahead of the fastest peer."""

import matplotlib.pyplot as plt


def draw(times, peers, path):
    """`times` has, for each workload, each runtime's time."""
    leads = {
        label: min(row[name] for name in peers if name in row) / row["wgvk"]
        for label, row in times.items()
        if "wgvk" in row and row.keys() & peers
    }
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "wgvk"})
    figure, axes = plt.subplots(figsize=(7, 0.8 + 0.28 * len(leads)), layout="constrained")
    colours = ["#2a7ab9" if lead >= 3 else "#d9822b" for lead in leads.values()]
    axes.bar_label(
        axes.barh(list(leads), list(leads.values()), color=colours), fmt="%.1fx", padding=3
    )
    axes.axvline(3, color="grey", linestyle="--", zorder=0)
    axes.invert_yaxis()
    axes.set_xlabel("wgvk's speed over the fastest peer's; the goal is 3")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
