"""`tune`: finds the layers, runs the trials, and holds the tuned model against the default."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tvm_ext.compiler.driver import Job, platform_of
from tvm_ext.errors import Error, choices
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.hardware import host, targets
from tvm_ext.hardware.costs import MEASURED_UNIT
from tvm_ext.ir.signature import Shapes
from tvm_ext.options import Options
from tvm_ext.options import records as stored
from tvm_ext.passes.fuse.choosing import Chooser, target_key, threads_key
from tvm_ext.rpc.config import Device, DeviceLike
from tvm_ext.rpc.remote import RemoteDevice, connection_of, device_target
from tvm_ext.rpc.session import pool_size
from tvm_ext.support import files
from tvm_ext.tuning import core, layers, profile
from tvm_ext.tuning.arrangement import Arrangements
from tvm_ext.tuning.campaign import Campaign
from tvm_ext.tuning.report import Tuning
from tvm_ext.tuning.search import STRATEGIES, Search
from tvm_ext.tuning.trial import MARGIN, Rig, in_turns
from tvm_ext.tuning.worker import Worker
from tvm_ext.verify.reference import inputs as generated

_log = logging.getLogger(__name__)

_TRIALS_A_LAYER = 64
_MODEL_TURNS, _MODEL_TURN_SECONDS = 9, 0.05
_MIN_BUILD_SECONDS = 10
_ARRANGING_SHARE = 0.4  # of the time, after which no more layouts and chains are tried


def tune(
    model: Any = None,
    target: targets.TargetLike | None = None,
    *,
    records: files.PathLike,
    device: DeviceLike | RemoteDevice | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    shapes: Shapes | None = None,
    pin: bool = False,
    force: Mapping[str, str] | None = None,
    winograd: bool = True,
    precision: str = "split",
    threads: int | None = None,
    search: str = "xgboost",
    seed: int = 0,
    timeout: float = 60,
    inputs: Mapping[str, np.ndarray] | None = None,
) -> Tuning:
    """Searches each layer's implementations and parameters, and adds every trial to `records`.

    Without a model, it measures the device's table of costs, which serves all models.

    Args:
        model, force, winograd, precision, threads: As for `compile`.
        target: What to tune for on this machine, if there is no `device`. By default "cpu".
        records: The file. Trials that it holds already are not repeated.
        device: A device file's name or path, or a `Remote`.
        trials, seconds: Stop after so many new trials, or so long. By default 64 trials a layer.
        shapes: The input shapes at which layers with symbolic sizes are timed.
        pin: Tune for a compile that is given the same `shapes`.
        search: "xgboost" or "random".
        timeout: Seconds for building one candidate, and for each step of running it.
        inputs: Real inputs for the runs of the whole model. Others are generated.
    """
    _check_arguments(trials, seconds, search, seed, timeout)
    if not isinstance(records, str | os.PathLike):
        raise Error(f"records must be the path of one file, not {records!r}")
    if not isinstance(pin, bool):
        raise Error(f"pin must be True or False, not {pin!r}: sizes go in shapes")
    if device is not None and target is not None:
        raise Error("a device has its own target: give one or the other")
    files.check_destination(records, [model] if isinstance(model, str | os.PathLike) else [])
    exists, start = os.path.exists(records), time.monotonic()
    held = stored.Records(records if exists else None)
    if exists and not stored.is_utf8(records):
        raise Error(f"{records}: is not in UTF-8, so trials cannot be added: save it again as that")
    if isinstance(model, str | os.PathLike):
        model = onnx_file.read(model, shapes)
    with contextlib.ExitStack() as stack:
        local = Device(str(target or "cpu"), target or "cpu")
        if device is None:
            platform_of(device_target(local)).check()
        remote = (
            device
            if isinstance(device, RemoteDevice)
            else stack.enter_context(RemoteDevice(device or local))
        )
        remote.release()
        if model is None:
            return _costs(remote, threads, records, start)
        count = threads_key(remote.target, host.checked_threads(threads) or remote.device.threads)
        options: dict[str, Any] = {
            "force": force,
            "winograd": winograd,
            "precision": precision,
            "threads": threads,
        }

        def job_with(*general: stored.Record) -> Job:
            known = stored.Records.of([*held.about(stored.COSTS), *general])
            own = Options(force, known, winograd, precision, count or None)
            return Job(model, remote.target, own, None, remote.device.cross_compiler)

        job = job_with()
        shapes = {**(shapes or {}), **{name: np.shape(x) for name, x in (inputs or {}).items()}}
        sizes = generated.concrete_shapes(job.signature, shapes)
        feeds = functools.partial(generated.generate, job.signature, job.proto, sizes, inputs)
        if guessed := [
            x.name for x in job.signature.pin(shapes).inputs if x.shape != sizes[x.name]
        ]:
            listed = ", ".join(f"{name}={list(sizes[name])}" for name in guessed)
            _log.warning("timing at %s, which is a guess: give the sizes that you will run", listed)
        options["shapes"] = sizes if pin else None
        whole = Arrangements(remote, job_with, layers.imported(job, sizes, pin)[1], count)
        deadline = start + (seconds or math.inf) * _ARRANGING_SHARE
        timer = functools.partial(_timer, remote, model, feeds, options)
        notes = whole.search(held, records, timer, deadline)
        job = job_with(*held.about(whole.key))
        # A chain would hide its layers from the profile.
        profiler = functools.partial(
            profile.measured, model, job_with(whole.unchained).options, feeds
        )
        found = layers.of(job, sizes, pin, profiler)
        machine = Chooser(remote.target, job.options).machine
        if not found:
            raise Error("the model has no layer with a choice of kernels")
        if trials is not None:
            found = layers.affordable(found, trials)
        searches = [Search(x, machine, search, [seed, n]) for n, x in enumerate(found)]
        campaign = Campaign(found, searches, target_key(remote.target), count, held, records)
        if campaign.has_broken_default:
            _log.warning("%s says that a default failed: to retry it, use a new file", records)
        if trials is None and seconds is None:
            trials = _TRIALS_A_LAYER * len(found)
        _search(campaign, remote, threads, timeout, trials, seconds)
        usual, tuned, verdict = _whole_model(campaign, remote, timer, records, job.options.records)
    elapsed = time.monotonic() - start
    return Tuning(
        campaign.trials,
        elapsed,
        campaign.results(),
        campaign.history,
        usual,
        tuned,
        notes + verdict,
    )


def _costs(remote: RemoteDevice, threads: int | None, path: files.PathLike, start: float) -> Tuning:
    """The table is kept unless its defaults turn out slower than the usual ones."""
    found = core.measured(remote)
    ratio = core.ratio(remote, found, threads)
    status = "confirmed" if ratio * MARGIN <= 1 else "timed"
    stored.append(
        path,
        stored.Record(stored.COSTS, target_key(remote.target), "measured", found, status, ratio, 1),
    )
    notes = [
        f"{name.replace('_', ' ')}: {value / MEASURED_UNIT:g}" for name, value in found.items()
    ]
    verdict = "and will be used" if status == "confirmed" else "so the usual table stays"
    notes.append(f"with this table sample layers are {1 / ratio:.2f}x as quick, {verdict}")
    return Tuning(1, time.monotonic() - start, [], [], notes=notes)


def _timer(
    remote: RemoteDevice,
    model: Any,
    feeds: Callable[[], Mapping[str, np.ndarray]],
    options: Mapping[str, Any],
    records: Any,
) -> Callable[[], float]:
    """Of the whole model, compiled with those records."""
    compiled = remote.compile(model, records=records, **options)
    return functools.partial(compiled.time, feeds(), _MODEL_TURN_SECONDS)


def _check_arguments(
    trials: int | None, seconds: float | None, search: str, seed: int, timeout: float
) -> None:
    if search not in STRATEGIES:
        raise Error(f"no search is called {search!r}: {choices(str(search), STRATEGIES)}")
    if trials is not None and (not isinstance(trials, int) or trials < 1):
        raise Error(f"trials must be a positive integer, not {trials!r}")
    if not isinstance(seed, int) or seed < 0:
        raise Error(f"the seed must be a whole number, not {seed!r}")
    for name, value in (("the time", seconds), ("the timeout", timeout)):
        if value is not None and not (isinstance(value, int | float) and 0 < value < 1e9):
            raise Error(f"{name} must be a positive number of seconds, not {value!r}")


def _search(
    campaign: Campaign,
    remote: RemoteDevice,
    threads: int | None,
    timeout: float,
    trials: int | None,
    seconds: float | None,
) -> None:
    connection, limits = connection_of(remote), remote.device.timeouts
    device = dataclasses.replace(
        remote.device, timeouts=dataclasses.replace(limits, run=min(limits.run, timeout))
    )
    rig = functools.partial(Rig, campaign.layers, device, connection, threads)
    count = pool_size(connection, limits.connect)
    _log.info("tuning %d distinct layers on %d device(s)", len(campaign.layers), count)
    workers = [Worker(rig, max(timeout, _MIN_BUILD_SECONDS)) for _ in range(count)]
    try:
        campaign.run(workers, trials or math.inf, seconds or math.inf)
    finally:
        for worker in workers:
            worker.stop()


def _whole_model(
    campaign: Campaign,
    remote: RemoteDevice,
    timer: Callable[[Any], Callable[[], float]],
    records: files.PathLike,
    general: stored.Records,
) -> tuple[float | None, float | None, list[str]]:
    """A kernel that wins alone, with its data in cache, can still lose among its neighbours."""
    if not campaign.has_gains:
        return None, None, ["no layer's kernel beat its default"]
    if campaign.has_broken_default:
        return None, None, ["a default does not work, so the whole models were not compared"]
    _log.info("timing the whole model, tuned and by default")
    try:
        ms, usual = in_turns(timer(records), timer(general), _MODEL_TURNS, math.inf)
    except Error as error:
        return None, None, [f"the whole model could not be timed: {error}"]
    finally:
        remote.release()
    if ms * MARGIN <= usual:
        return usual, ms, []
    campaign.withdraw_gains()
    return (
        usual,
        usual,
        [f"the winners made the model {ms / usual:.2f}x as slow, and are withdrawn"],
    )
