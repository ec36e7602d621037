"""Slow cases that run only with `--long`. Each repeats a test that always runs in another form."""

import re

PATTERNS = [
    r"test_backend.py::test_node\[.*(window|quantizelinear).*_expanded",
    r"test_backend.py::test_node\[opencl-test_(lstm|gru|.*rnn|.*ft|.*window|col2im|.*linear)",
    r"test_recurrent.py::test_(every_input.*opencl-(gru_|rnn)|quantised_lstm.opencl-True)",
    r"test_signals.py::test_(each_way.*opencl-(1|20|131072)\]|stft.opencl-[56])",
    r"test_(recurrent|signals).py::test_many_random",
    r"test_backend.py::test_node\[opencl-.*(_expanded|_log_prob|_[34]d)",
    r"test_real_exports.py::test_pytorch\[(unet|fcn).*-dynamo",
    r"test_real_exports.py::test_pytorch\[(mask decoder|generator|language model)-torchscript",
    r"test_losses.py::test_scores_at_an_ignored_position_have_no_effect\[opencl-.*inf",
    r"test_losses.py::test_any_ignore_index\[opencl-.*int32",
    r"test_other_operators.py::test_agrees_with_onnx_runtime\[opencl-.*-static",
    r"test_adreno.py::test_workload\[texture-[124]",
    r"test_harness.py::test_example_model_through_the_tracker\[(unet_loss|dcgan)",
    r"test_gpus.py::test_example_model\[unet_loss",
    r"test_bundle.py::test_a_bundle_runs_with_nothing_but_numpy\[cpu",
    r"test_package.py::test_install_runs_outside_the_checkout\[git",
]


def is_long(item):
    return any(re.search(pattern, item.nodeid) for pattern in PATTERNS)
