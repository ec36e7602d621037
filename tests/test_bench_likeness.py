"""Which peers of a chaotic model are timed."""

import numpy as np
import pytest

import tvm_ext
from tvm_ext.bench import measure
from tvm_ext.support import tensor_files


def test_spikes_do_not_rule_out_a_peer_but_another_level_does(tmp_path):
    ours, theirs = np.random.default_rng(0).standard_normal((2, 1000), np.float32)
    theirs[:20] *= 500
    ours[-1] = theirs[-1] = np.nan
    tensor_files.write(path := str(tmp_path / "out.npz"), {"0": theirs})
    measure._require_likeness(path, [ours])
    with pytest.raises(tvm_ext.Error, match="in size or magnitude"):
        measure._require_likeness(path, [3 * ours])
