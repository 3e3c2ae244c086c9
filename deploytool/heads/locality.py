"""Whether a list of anchors lies on its grid as assumed: a change to the input must show at its place."""

import numpy as np

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.grid import Grid
from deploytool.heads.fitting import Fit
from deploytool.heads.probe import probe_tensor
from deploytool.runtimes.model import Model

PLACE = np.array([0.75, 0.3])  # x and y, as shares of the input
REACH = 0.2
FEWEST_CELLS = 12  # on a smaller map, every cell sees the whole image


def misplaced(model: Model, fit: Fit, batch: int) -> str | None:
    """Maps show their own grid, and a network that does not answer locally shows nothing."""
    head, size = fit.head, fit.size
    if size is None or "H" in head.axes[0] or min(size) < FEWEST_CELLS * head.strides[0]:
        return None
    tensor = probe_tensor((batch, 3, *size))
    before = Fit(head, model.run(tensor), size).table
    (left, top), (right, bottom) = (((PLACE + shift) * size[::-1]).astype(int) for shift in (-0.04, 0.04))
    tensor[:, :, top:bottom, left:right] += 0.5
    change = np.nan_to_num(np.abs(Fit(head, model.run(tensor), size).table - before))[0].sum(
        head.channel_axis - 1
    )
    finest = change[: head.anchors_by_level(size)[0]]
    strongest = np.argsort(-finest)[: max(4, len(finest) // 200)]
    if finest[strongest].min() <= max(1e-4, 5 * np.median(finest)):
        return None
    found = Grid(head, np.array(size[::-1]), NUMPY).locate(strongest[None, None])
    distance = np.abs((found["cell"] + 0.5) / found["cells"] - PLACE[:, None])[0].max(0)
    return (
        "a change to the input shows at other cells, so its anchors lie in another order"
        if np.median(distance) > REACH
        else None
    )
