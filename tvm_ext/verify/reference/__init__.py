"""What results are checked against. Nothing here imports TVM or shares code with the compiler."""

from collections.abc import Callable, Mapping

import numpy as np

Inputs = Mapping[str, np.ndarray]
# From named inputs to the outputs in graph order. `Model.run` is one.
Runner = Callable[[Inputs], list[np.ndarray]]
