"""The tuner's reference, which it holds every candidate against, agrees with the kernels."""

import functools

import cases
import pytest
from graphs import assert_agrees

from tvm_ext.compiler.driver import Job
from tvm_ext.hardware import targets
from tvm_ext.strategies import table
from tvm_ext.tuning import layers, trial
from tvm_ext.verify.reference import kernels
from tvm_ext.verify.reference.compare import default_rtol

MAKERS = {
    "conv": functools.partial(cases.convolution, op_type="Conv"),
    "conv_transpose": functools.partial(cases.convolution, op_type="ConvTranspose"),
    **{x: getattr(cases, x) for x in ("einsum", "loss", "softmax")},
    "integer_product": cases.quantised_layer,
    **{x: getattr(cases, x) for x in ("attention", "linear_loss", "normalisation")},
}


@pytest.mark.filterwarnings("ignore:ConvTranspose with SAME")
@pytest.mark.parametrize("operator", MAKERS)
@cases.seeds(2)
def test_the_default_of_a_random_layer_passes(operator, seed):
    case = MAKERS[operator](seed)
    job = Job(case.model(), "cpu")
    for layer in layers.of(job, {name: x.shape for name, x in case.feeds.items()}, pin=False):
        entry, problem = layer.implementations[0], layer.problem
        _, choice = table.kernel(entry, problem, targets.machine(job.target))
        arrays = kernels.arguments(problem, layer.shape)
        with job.target:
            mod = trial.module(
                layer, layers.Candidate(entry.name, choice, 0, 0), arrays, job.target
            )
        alone = Job(mod, "cpu")
        outputs = alone.build(alone.signature, mod).run(trial.varying(layer, arrays), 1)
        expected = kernels.evaluate(problem, arrays, layer.shape(problem.output))
        assert_agrees(outputs, [expected], default_rtol([expected.dtype.name]))
