"""Compares one output with its reference."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

# Room for rounding in a deep model, and far less than a wrong or missing term would cause.
_RTOL = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# A mask dwarfs the other values. So does a signal the rounding noise of its silences, but that is
# not large in itself.
_MASK_RATIO, _LEAST_MASK = 1e5, 1e3
# Of an output's largest value: so many times rtol, but no more than this share.
_FAR_RTOLS, _FAR_SHARE = 100, 0.1
_QUIET_DB = 90  # a ratio of signal to noise is shown below this
_QUANTILES = {"least": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "largest": 1}


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def default_rtol(dtypes: Iterable[str], overrides: Mapping[str, float] | None = None) -> float:
    """That of the least precise type."""
    bounds = _RTOL | dict(overrides or {})
    return max((bounds[dtype] for dtype in dtypes if dtype in _RTOL), default=bounds["float64"])


@dataclass(frozen=True)
class Comparison:
    """`fault` says what is wrong, and is empty if nothing is.

    Where values differ, `spread` has quantiles of the error, and `peak` the largest that is right.
    `snr_db` is the ratio of signal to noise in decibels, if floats differ by finite amounts.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    max_error: float
    fault: str = ""
    spread: dict[str, float] = field(default_factory=dict)
    peak: float | None = None
    snr_db: float | None = None

    def is_far(self, rtol: float) -> bool:
        """Whether a value is off by more than rounding can explain. A stray NaN always is."""
        share = min(_FAR_RTOLS * rtol, _FAR_SHARE)
        return self.peak is not None and self.max_error > share * self.peak

    def __str__(self) -> str:
        verdict = self.fault or f"agrees, largest error {self.max_error:.2g}"
        if self.snr_db is not None and self.snr_db < _QUIET_DB:
            verdict += f"; signal to noise {self.snr_db:.0f} dB"
        spread = ", ".join(f"{name} {error:.2g}" for name, error in self.spread.items())
        summary = f"{self.name}: {self.dtype}{list(self.shape)}: {verdict}"
        return f"{summary}\n  absolute error: {spread}" if spread else summary


def compare(
    name: str, actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float | None = None
) -> Comparison:
    """Allows `rtol * |expected| + atol`. Integers, infinities and NaNs must be equal.

    A sum's rounding error follows the size of its terms and not its own, so `atol` defaults to
    `rtol` times the mean magnitude of `expected`.
    """

    def verdict(max_error: float, fault: str = "") -> Comparison:
        return Comparison(name, actual.dtype.name, actual.shape, max_error, fault, snr_db=snr)

    snr = None

    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return verdict(np.inf, f"the reference is {expected.dtype}{list(expected.shape)}")
    got, wanted = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    equal = (actual == expected).ravel() | (np.isnan(got) & np.isnan(wanted))
    with np.errstate(all="ignore"):
        errors = np.where(equal, 0, np.nan_to_num(np.abs(got - wanted), nan=np.inf, posinf=np.inf))
    wrong = ~equal
    magnitudes = np.where(np.isfinite(wanted), np.abs(wanted), 0)
    if is_float(actual.dtype):
        floor = rtol * typical_magnitude(expected) if atol is None else atol
        wrong = errors > rtol * magnitudes + floor
        with np.errstate(all="ignore"):
            ratio = 20 * np.log10(np.linalg.norm(magnitudes) / np.linalg.norm(errors))
        snr = float(ratio) if np.isfinite(ratio) else None
    if not wrong.any():
        return verdict(float(errors.max(initial=0)))
    worst = np.unravel_index(np.where(wrong, errors, -1).argmax(), actual.shape)
    quantiles = np.quantile(errors, list(_QUANTILES.values()), method="lower")
    result = verdict(
        float(errors.max()),
        f"{wrong.sum():,} of {wrong.size:,} elements differ; the worst, at "
        f"{list(map(int, worst))}, is {actual[worst]} and should be {expected[worst]}",
    )
    spread = dict(zip(_QUANTILES, quantiles.tolist()))
    return replace(result, spread=spread, peak=float(magnitudes.max()))


def ordinary_magnitudes(array: np.ndarray) -> np.ndarray:
    """Those that are finite and not zero."""
    magnitudes = np.abs(array.astype(np.float64)).ravel()
    return magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]


def typical_magnitude(array: np.ndarray) -> float:
    """The mean magnitude, leaving out values so huge that they can only be masks."""
    magnitudes = ordinary_magnitudes(array)
    if not magnitudes.size:
        return 0.0
    limit = max(_MASK_RATIO * np.quantile(magnitudes, 0.25), _LEAST_MASK)
    return float(magnitudes[magnitudes <= limit].mean())
