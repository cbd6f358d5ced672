"""The plain definition of the kernel that compares. It adds in the same order, since a manifest keeps the figures."""

import numpy as np

from ckptfix.formats.kernels import LANES, STRETCH

_LINES_AT_ONCE = 64


def _add_in_turn(total: np.ndarray, products: np.ndarray) -> None:
    """Add exact products to float32 sums, rounding once for each as a fused multiply-add does."""
    for product in products:
        np.add(total, product, out=total, casting="same_kind")


def _sum_of_stretch(products: np.ndarray) -> np.ndarray:
    """From [lines, 3, places] to [lines, 3]: each lane by itself, and then half of the lanes onto the others."""
    lanes = np.zeros((*products.shape[:2], LANES), np.float32)
    _add_in_turn(lanes, np.moveaxis(products.reshape(*products.shape[:2], -1, LANES), 2, 0))
    while half := lanes.shape[2] // 2:
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes[..., 0]


def sum_differences(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of float32 [lines, length], sum theirs², miss² and miss x theirs along each line and across the lines."""
    count, length = ours.shape
    along, across = np.zeros((count, 3)), np.zeros((3, length + -length % LANES), np.float32)
    with np.errstate(all="ignore"):
        for band in (slice(start, start + _LINES_AT_ONCE) for start in range(0, count, _LINES_AT_ONCE)):
            wanted, miss = theirs[band].astype(np.float64), (ours[band] - theirs[band]).astype(np.float64)
            products = np.zeros((len(wanted), *across.shape))
            for term, factors in enumerate(((wanted, wanted), (miss, miss), (miss, wanted))):
                np.multiply(*factors, out=products[:, term, :length])
            _add_in_turn(across, products)
            for start in range(0, length, STRETCH):
                along[band] += _sum_of_stretch(products[..., start : start + STRETCH])
    return along.T, across[:, :length]
