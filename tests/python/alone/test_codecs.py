"""The conversions, against ml_dtypes and en_dtypes."""

import en_dtypes
import ml_dtypes
import numpy as np
import pytest

import mpx

TYPES = [
    np.float16,
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e4m3fnuz,
    en_dtypes.hifloat8,
]
pytestmark = [
    pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: dtype.__name__),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def codes_of(dtype):
    width = np.dtype(dtype).itemsize
    return np.arange(256**width, dtype=f"u{width}").view(dtype)


def converted(values, dtype):
    out = np.empty(values.shape, dtype)
    return out, mpx.convert(values, out).found_inf()


def test_every_code_has_their_value(dtype):
    codes = codes_of(dtype)
    np.testing.assert_array_equal(converted(codes, np.float32)[0], codes.astype(np.float32))


def test_values_round_to_their_codes(dtype):
    values = codes_of(dtype).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    ties = values[:-1] / 2 + values[1:] / 2
    bits = (
        np.random.default_rng(0).integers(2**32, size=1_000_000, dtype=np.uint32).view(np.float32)
    )
    beside = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    inputs = np.concatenate([values, ties, *beside, bits[np.abs(bits) <= values[-1]]])
    ours, flagged = converted(inputs, dtype)
    assert ours.tobytes() == inputs.astype(dtype).tobytes()
    assert not flagged


def test_overflow_is_flagged(dtype):
    assert converted(np.array([np.finfo(np.float32).max], np.float32), dtype)[1]
