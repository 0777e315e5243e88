import numpy as np
import pytest
from pycocotools import mask as coco

from engines.tasks.run_lengths import decode_mask, encode_mask


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 1])
def test_masks_are_written_as_pycocotools_writes_them(density):
    random = np.random.default_rng(0)
    for case in range(60):
        height, width = random.integers(1, 2000 if case % 20 == 1 else 9, 2)
        (top, bottom), (left, right) = (
            (0, side) if case % 3 == 0 else sorted(random.integers(0, side + 1, 2)) for side in (height, width)
        )
        whole = np.zeros((height, width), np.uint8, order="F")
        whole[top:bottom, left:right] = random.random((bottom - top, right - left)) < density
        counts = encode_mask(whole[top:bottom, left:right].T > 0, left, top, width, height)
        assert counts == coco.encode(whole)["counts"].decode()
        assert np.array_equal(decode_mask(counts, width, height), whole)
