"""Slow cases that run only with `--long`. Each repeats a test that always runs in another form."""

import functools
import hashlib
import math
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

PATTERNS = [
    r"test_speech_exports.py::test_a_(filter|quantised_enhancer.Q)",
    r"test_recurrent.py::test_(every_input.*opencl-(gru|rnn)|quantised_lstm.opencl)",
    r"test_signals.py::test_(each_way.*opencl-(1|20|131072)\]|stft.opencl-[56])",
    r"test_(recurrent|signals).py::test_many_random",
    r"test_real_exports.py::test_pytorch\[(unet|fcn).*-dynamo",
    r"test_real_exports.py::test_pytorch\[(mask decoder|generator|language model)-torchscript",
    r"test_losses.py::test_scores_at_an_ignored_position_have_no_effect\[opencl-.*inf",
    r"test_losses.py::test_any_ignore_index\[opencl-.*int32",
    r"test_other_operators.py::test_agrees_with_onnx_runtime\[opencl-.*-static",
    r"test_merging.py::test_a_long_chain_is_cut.cpu",
    r"test_adreno.py::test_workload\[texture-[1-5]",
    r"test_harness.py::test_example_model_through_the_tracker\[(unet_loss|dcgan)",
    r"test_bundle.py::test_a_bundle_runs_with_nothing_but_numpy\[cpu",
    r"test_package.py::test_install_runs_outside_the_checkout\[git",
    r"test_package.py::test_the_lowest_declared",
    r"test_op_db.py::test_all",
    r"test_packages.py::",
    r"test_one_meaning.py::test_(?!float_corners).*opencl",
    r"test_(large_attributes|long_sums).py::.*opencl",
    r"test_long_sums.py::test_(positions|more_equal)",
    r"test_bundle.py::test_a_cuda_bundle",
    r"test_commands.py::test_bench_of_(workloads_beside_every_peer|concurrent_callers)",
    r"test_cache.py::test_a_model_of_over_two",
    r"test_serving.py::test_twenty_thousand",
    r"test_cpp_server.py::test_tun",
    r"test_gpus.py::test_a_device_with_small_work_groups.(device|name)",
    r"test_integration_pages.py::test_(kokoro|streaming|the_c_program|piper_speaks_through)",
    r"test_examples.py::test_a_u_net_learns",
    r"test_training.py::test_a_transformer_at_any_length",
    r"test_c_library.py::test_aarch64",
    r"dynamo/test_backend.py::test_bench",
    r"test_docs.py::test_the_tutorial_runs",
    r"test_failures.py::test_kernel_that_hangs\[stock",
    r"test_gpus.py::test_(example_model|random_cases_of_every_cuda_kernel)",
    r"test_gpus.py::test_no_workload_spills.*\[(conv_transpose|einsum)",
    r"test_pytest_plugin.py::test_the_example_suite_under_xdist",
    r"test_textures.py::test_workload\[texture-[1-5]",
    # nvcc takes seconds for each model. These run on OpenCL too, whose schedules CUDA shares.
    r"^(?!.*(test_backend|test_random_gpu_cases)).*\[(.*-)?cuda",
    r"test_running.py::test_(piper|explain_times)",
]

# Tests with many alike cases. Of each, one case in so many always runs, on each kind of target.
SAMPLED = {
    r"test_backend.py::test_node\[cpu": 16,
    r"test_backend.py::test_node\[opencl": 60,
    r"test_backend.py::test_node\[cuda": 300,
    r"test_random_gpu_cases.py::test_(conv|einsum|loss|softmax).*\[cuda": 4,
    r"cuda/test_kernels.py::": 4,
    r"test_machine_code.py::test_a_standard_workload_is_lean": 26,
    r"dynamo/test_operators.py::": 3,
    r"dynamo/test_backend.py::test_(every_form|random|changed|other_types)": 3,
    r"test_running.py::test_an_unfit_machine": 2,
    r"test_faults.py::test_answer\[opencl": 2,
    r"test_attention.py::test_random_forms": 4,
    r"test_backprop.py::test_matches_tensorflow": 3,
    r"test_chains.py::test_other_slices_of_a_product": 3,
    r"test_examples.py::test_pytorch_model_passes_check": 3,
    r"test_harness.py::test_operator": 3,
    r"test_indices.py::test_index_out_of_range": 3,
    r"test_losses.py::": 4,
    r"test_masked_losses.py::test_as_": 4,
    r"test_other_operators.py::test_(agrees_with_onnx_runtime|normalising_off_centre)": 4,
    r"test_real_exports.py::test_(pytorch|keras)": 4,
    r"test_long_lines.py::test_(extremes|sums|top_k|no_loop)": 3,
    r"test_merging.py::test_(random_chains|a_skew|assigning_a_column)": 3,
    r"test_scratch.py::": 3,
    r"test_one_meaning.py::test_every_operator": 24,
    r"test_one_meaning.py::test_(integer_corners|a_range_of|a_size_wraps|a_computed_size_of)": 3,
    r"test_large_attributes.py::": 6,
    r"test_long_sums.py::": 3,
    r"test_textures.py::test_chained_layers": 2,
    r"test_(conv_transpose|einsum).py::.*\[opencl": 4,
    r"test_einsum.py::test_integers_are_exact": 3,
    r"test_streaming.py::test_(heads_that_stream|random_decoders)": 4,
    r"test_training.py::test_(random|every_form|a_head_never)": 3,
    r"test_(channels_last|row_chains|gradients).py::test_random": 3,
    r"test_layouts.py::test_a_chain_is_transposed": 3,
    r"test_winograd_range.py::test_patches": 3,
    r"test_language_models.py::": 2,
    r"test_c_library.py::test_(runs_at_any_size|a_refused_export|a_state_keeps)": 3,
    r"test_package.py::test_a_module_that_others_load": 3,
}


# ONNX's tests of our three operators, all of which run on a CPU every time.
ALWAYS = r"test_backend.py::test_node\[cpu-test_(convtranspose|einsum|nllloss|sce)"


@functools.cache
def seed():
    """From the commit's files, so that each commit has a sample of its own, and repeats it."""
    if stated := os.environ.get("TVM_EXT_SAMPLE"):
        return stated
    command = "git", "rev-parse", "--short=8", "HEAD^{tree}"
    try:
        done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    except FileNotFoundError:
        return "0"
    return done.stdout.strip()[:8] if done.returncode == 0 else "0"


def long_ones(names):
    """Those among the tests' node ids that are left out by default."""
    found = {name for name in names if any(re.search(pattern, name) for pattern in PATTERNS)}
    groups = defaultdict(list)
    for name in (x for x in set(names) - found if not re.search(ALWAYS, x)):
        if one_in := next((n for pattern, n in SAMPLED.items() if re.search(pattern, name)), None):
            target = re.search(r"\[(cpu|opencl|cuda)\b", name)
            groups[name.partition("[")[0], target and target[1], one_in].append(name)
    for (_, _, one_in), cases in groups.items():
        cases.sort(key=lambda name: hashlib.sha256(f"{seed()} {name}".encode()).digest())
        found.update(cases[math.ceil(len(cases) / one_in) :])
    return found
