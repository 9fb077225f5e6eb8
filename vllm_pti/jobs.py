"""What a step asks of the cache edit."""

from typing import NamedTuple

import numpy as np


class Jobs(NamedTuple):
    """One entry for each block. No target is another entry's source."""

    source: np.ndarray  # int [blocks]
    target: np.ndarray  # int [blocks]; the source itself, for an edit in place
    vectors: np.ndarray  # int [blocks]; index into the directions
    text_row: np.ndarray  # int [blocks]; negative in a block without one
    image_rows: np.ndarray  # bool [blocks, block_size]
    strengths: np.ndarray  # float32 [blocks, 2 (image, text), 2 (key, value)]
