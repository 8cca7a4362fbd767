"""Training checkpoints: written atomically, and read without running any code."""

import io
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from pyg_hetero_ext.experiments.files import replace_file

# Format 2 added state["parameters"], the names of the optimiser's parameters.
FORMAT, READABLE = 2, (1, 2)


def save(path: Path, settings: dict[str, Any], state: dict[str, Any]) -> None:
    # In memory first: torch's writer turns a failed write into an error about its archive.
    content = io.BytesIO()
    torch.save({"format": FORMAT, "settings": settings, "state": state}, content)
    replace_file(path, [content.getbuffer()], "checkpoint")


def load(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The saved settings and state."""
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint {path}")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums.
            if archive.testzip() is not None:
                raise ValueError("a checksum is wrong")
        saved = torch.load(path, map_location="cpu", weights_only=True)
        version, saved_settings, state = saved["format"], saved["settings"], saved["state"]
    except Exception as error:
        raise ValueError(
            f"{path} is damaged or is no checkpoint ({type(error).__name__}); it was left as it "
            "is. Move it away to start afresh"
        ) from error
    if version not in READABLE:
        raise ValueError(f"{path} has format {version}, but this release reads formats {READABLE}")
    return saved_settings, state


def load_weights(path: Path, model: Module, weights: dict[str, Any]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(
            f"{path} belongs to another run, whose weights do not fit this graph and model; it "
            f"was left as it is. {error}"
        ) from error


def load_optimizer_state(
    optimizer: Optimizer, state: dict[str, Any], model: Module, names: Iterable[str]
) -> None:
    """Loads a ``state`` that was saved while ``model`` listed its parameters in another order.

    Args:
        optimizer: built as the saved one was. Each of its groups must be ``model.parameters()``,
            or a selection that keeps their order.
        state: the saved ``optimizer.state_dict()``.
        model: the model that ``optimizer`` trains.
        names: the parameters' names in the old order; the saved ``model.state_dict()`` will do.
    """
    ids = {name: id(p) for name, p in model.named_parameters(remove_duplicate=False)}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    # A tied parameter counts once, and one that the model has lost is known only by its name.
    old_order = dict.fromkeys(ids.get(name, name) for name in names if name not in buffers)
    if len(state["param_groups"]) != len(optimizer.param_groups):
        raise ValueError(
            f"state has {len(state['param_groups'])} parameter groups, "
            f"but optimizer has {len(optimizer.param_groups)}"
        )
    groups, moments = [], {}
    for number, (group, saved) in enumerate(zip(optimizer.param_groups, state["param_groups"])):
        members = dict.fromkeys(map(id, group["params"]))
        listed: list[int | str] = [key for key in old_order if key in members]
        found = len(listed)
        if found < len(saved["params"]):
            listed = [key for key in old_order if key in members or isinstance(key, str)]
        if found != len(members) or len(listed) != len(saved["params"]):
            raise ValueError(
                f"Group {number} has {len(saved['params'])} parameters in state and "
                f"{len(members)} in optimizer, of which names lists {found}"
            )
        position = {key: at for at, key in enumerate(listed)}
        moved = {
            field: [saved[field][position[key]] for key in members]
            for field in ("params", "param_names")
            if field in saved
        }
        groups.append({**saved, **moved})
        moments.update({at: state["state"][at] for at in moved["params"] if at in state["state"]})
    optimizer.load_state_dict({"state": moments, "param_groups": groups})
