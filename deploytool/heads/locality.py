"""Whether a list of anchors lies on its grid as assumed: a change to the input must show at its place."""

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.geometry import Floats
from deploytool.boxes.grid import Grid
from deploytool.heads.fitting import Fit
from deploytool.heads.probe import probe_tensor
from deploytool.runtimes.model import Model
from deploytool.spec.head import Head, Size

MISPLACED = "a change to the input shows at other cells, so its anchors lie in another order"
PLACE = np.array([0.75, 0.3])  # x and y, as shares of the input
REACH = 0.15  # of its longer side
FEWEST_CELLS = 12  # on a smaller map, every cell sees the whole image


def misplaced(model: Model, fit: Fit, batch: int) -> bool:
    """Only if another order puts the change far nearer. Maps show their own grid."""
    head, size = fit.head, fit.size
    if size is None or "H" in head.axes[0] or min(size) < FEWEST_CELLS * head.strides[0]:
        return False
    tensor = probe_tensor((batch, 3, *size))
    before = Fit(head, model.run(tensor), size).table
    (left, top), (right, bottom) = (
        (PLACE * size[::-1] + shift * head.strides[0]).astype(int) for shift in (-1.5, 1.5)
    )
    tensor[:, :, top:bottom, left:right] += 0.5
    change = np.nan_to_num(np.abs(Fit(head, model.run(tensor), size).table - before))[0].sum(
        head.channel_axis - 1
    )
    finest = head.anchors_by_level(size)[0]
    other_order = head.changed(order="by-cell" if head.order == "by-anchor" else "by-anchor")
    others = (
        _distance(change[-finest:], head, size, PLACE),
        _distance(change[:finest], head, size[::-1], PLACE[::-1]),
        _distance(change[:finest], other_order, size, PLACE),
    )
    return _distance(change[:finest], head, size, PLACE) > max(REACH * max(size), 3 * min(others))


def _distance(change: Floats, head: Head, size: Size, place: NDArray[np.float64]) -> float:
    """In pixels, from the place to the anchors of the finest level that change most."""
    strongest = np.argsort(-change)[: max(4, len(change) // 200)]
    if change.max() < 1e-4:
        return max(size)
    found = Grid(head, np.array(size[::-1]), NUMPY).locate(strongest[None, None])
    return float(
        np.median(np.abs((found["cell"] + 0.5) * found["stride"] - (place * size[::-1])[:, None])[0].max(0))
    )
