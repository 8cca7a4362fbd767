"""Figures of a run. They need the ``plot`` extra."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

from pyg_hetero_ext.experiments.labels import METRIC_TITLES
from pyg_hetero_ext.experiments.models import HAN, embed
from pyg_hetero_ext.experiments.task import Task
from pyg_hetero_ext.experiments.training import Result


def _literal(text: object) -> str:
    """Keeps Matplotlib from reading a name as mathematics."""
    return str(text).replace("$", r"\$")


def _figure(panels: int, width: float = 4.6, height: float = 3.6) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width * panels, height), layout="constrained")
    axes = list(figure.subplots(1, panels, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plot_curves(histories: Mapping[str, Mapping[str, Sequence[float]]]) -> Figure:
    """Training loss and validation score by epoch, for each named ``Result.history``."""
    labels = {"loss": "training loss"}
    labels |= {f"val_{name}": f"validation {title}" for name, title in METRIC_TITLES.items()}
    keys = [key for key in labels if all(key in history for history in histories.values())]
    figure, axes = _figure(len(keys))
    for panel, key in zip(axes, keys):
        lines = [panel.plot(range(1, len(h[key]) + 1), h[key])[0] for h in histories.values()]
        panel.set(xlabel="epoch", ylabel=labels[key])
        panel.legend(lines, map(_literal, histories), frameon=False)
    return figure


def plot_embeddings(
    embeddings: Mapping[str, Tensor],
    labels: Tensor,
    class_names: Sequence[str] | None = None,
    max_points: int = 3000,
    scale: str | None = None,
) -> Figure:
    """A t-SNE map of each named [nodes, width] tensor, coloured by label.

    With ``scale``, the labels are amounts, and a colour bar of that name replaces the legend.
    """
    figure, axes = _figure(len(embeddings), height=4.4)
    shown = torch.randperm(labels.numel(), generator=torch.Generator().manual_seed(0))[:max_points]
    labels = labels.cpu()[shown]
    classes = [] if scale else labels.unique().tolist()
    for panel, (name, z) in zip(axes, embeddings.items()):
        tsne = TSNE(perplexity=min(30, shown.numel() / 3), random_state=0)
        x, y = tsne.fit_transform(z.detach().float().cpu()[shown].numpy()).T
        dots = [
            panel.scatter(x[labels.numpy() == c], y[labels.numpy() == c], s=5, linewidths=0)
            for c in classes
        ]
        if scale:
            shaded = panel.scatter(x, y, c=labels.numpy(), s=5, linewidths=0)
        panel.set_title(f"{_literal(name)} (t-SNE)")
        panel.set_axis_off()
    if scale:
        figure.colorbar(shaded, ax=axes, label=_literal(scale))
        return figure
    names = [_literal(class_names[c]) if class_names else f"class {c}" for c in classes]
    figure.legend(dots, names, loc="outside lower center", ncols=4, markerscale=3, frameon=False)
    return figure


def plot_semantic_weights(weights: Mapping[Any, Tensor | float]) -> Figure:
    """A bar for each edge type's semantic weight."""
    figure, (panel,) = _figure(1, width=6, height=0.9 + 0.4 * len(weights))
    names = [_literal(kind if isinstance(kind, str) else " → ".join(kind)) for kind in weights]
    values = [torch.as_tensor(weight).float().mean().item() for weight in weights.values()]
    panel.bar_label(panel.barh(range(len(names)), values, tick_label=names), fmt="%.2f", padding=3)
    panel.set(xlabel="semantic weight", xlim=(0, 1.1))
    panel.invert_yaxis()
    return figure


def save_plots(folder: Path, name: str, result: Result, task: Task) -> None:
    model = result.model.cpu()
    labels, nodes = task.labels(), result.nodes["test"]
    if len(nodes) < 2:  # Too few to map.
        nodes = labels.known.nonzero().view(-1)
    y, scale = labels.y[nodes], None
    if labels.kind == "multi":
        y, scale = y.nansum(1), "number of labels"
    elif labels.kind == "real":
        y, scale = y[:, 0], "label" if labels.width == 1 else "first column of the labels"
    z = {f"{name} on {task.name}": embed(model, task.data)[nodes]}
    figures = {
        "curves": plot_curves({name: result.history}),
        "embeddings": plot_embeddings(z, y, scale=scale),
    }
    if isinstance(model, HAN):
        figures["semantic_weights"] = plot_semantic_weights(model.semantic_weights(task.data))
    for stem, figure in figures.items():
        figure.savefig(folder / f"{stem}.png", dpi=150)
