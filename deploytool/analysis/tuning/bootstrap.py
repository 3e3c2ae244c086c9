"""How much of a gain in AP may be the luck of the sample."""

import numpy as np

from deploytool.boxes.geometry import Doubles, Floats

RESAMPLES, CONFIDENCE = 200, 0.95
FEWEST_IMAGES = 20  # resamples of fewer say too little about other images
ROUNDING = 1e-9


def resampled(images: int) -> Floats:
    """[images,1+R]: how often each image is drawn. The first column is the sample itself."""
    draws = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    return np.ascontiguousarray(np.vstack([np.ones(images), draws]).T, np.float32)


def margins(gains: Doubles) -> Doubles:
    """[settings], from [settings,1+R]: with CONFIDENCE, every true gain is within its margin, all at once.

    The best of forty gains would often be beyond an interval that was made for one.
    """
    deviations = gains[:, 1:] - gains[:, :1]
    spread = np.sqrt((deviations**2).mean(1)) + ROUNDING
    worst = (np.abs(deviations) / spread[:, None]).max(0)
    return np.asarray(spread * max(1, np.quantile(worst, CONFIDENCE)))
