"""`run` takes arrays as they come."""

import ml_dtypes
import numpy as np
import pytest
from support import op

from paddle_netop.engine import InputError, backward, create_op, run
from paddle_netop.engine.runtime.call import LARGE


def unaligned(x):
    shifted = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    shifted[...] = x
    return shifted


def read_only(x):
    return np.broadcast_to(x, x.shape)


FORMS = {
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.stack([x, x], -1)[..., 0],
    "backwards": lambda x: x[::-1].copy()[::-1],
    "unaligned": unaligned,
    "read-only": read_only,
    "subclass": np.ma.masked_array,
    "half": lambda x: x.astype("f2" if x.dtype.kind == "f" else "u1"),
    "big-endian half": lambda x: x.astype(">f2" if x.dtype.kind == "f" else ">i2"),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16 if x.dtype.kind == "f" else "u8"),
}
NET = create_op(
    {
        "type": "net",
        "ops": [
            op("lookup_table", "table ids", "rows"),
            op("add_two", "rows x", "sum"),
            op("prelu", "sum alpha", "y"),
        ],
    }
)


def inputs(rows):
    """Small whole numbers, which every type holds exactly."""
    rng = np.random.default_rng(0)
    floats = {"table": (5, 64), "x": (rows, 64), "y@GRAD": (rows, 64)}
    scope = {name: rng.integers(-9, 9, shape).astype("f4") for name, shape in floats.items()}
    return scope | {"ids": rng.integers(0, 5, rows), "alpha": np.array([0.25], "f4")}


@pytest.mark.parametrize("rows", [3, LARGE // 64])
@pytest.mark.parametrize("form", FORMS)
def test_any_order_width_or_layout(form, rows):
    plain = inputs(rows)
    total = plain["table"][plain["ids"]] + plain["x"]
    slope = np.where(total > 0, 1, plain["alpha"])
    scope = {name: FORMS[form](value) for name, value in plain.items()}
    given = dict(scope)
    run(NET, scope)
    run(backward(NET), scope)
    np.testing.assert_array_equal(scope["y"], total * slope, strict=True)
    np.testing.assert_array_equal(scope["x@GRAD"], plain["y@GRAD"] * slope, strict=True)
    assert all(scope[name] is value for name, value in given.items())


@pytest.mark.parametrize(
    ("types", "result"), [("g >f8", "f8"), ("f2 f8", "f8"), ("f2 >f4", "f4"), ("g f2", "f8")]
)
def test_widths_that_kernels_lack_join_those_that_they_have(types, result):
    scope = {name: np.full(2, 1.5, dtype) for name, dtype in zip("ab", types.split())}
    run(create_op(op("add_two", "a b", "y")), scope)
    np.testing.assert_array_equal(scope["y"], np.full(2, 3, result), strict=True)


@pytest.mark.parametrize(
    ("scope", "message"),
    [
        ({"x": np.array([2**63], "u8")}, "'x': holds 9223372036854775808"),
        ({"x": np.array([1j])}, "'x': holds complex128 values"),
        ({"x": np.ones(2), "x@OFFSETS": [0, 1.5, 2]}, "'x@OFFSETS': holds 1.5"),
    ],
)
def test_what_would_be_lost_is_refused(scope, message):
    with pytest.raises(InputError, match=message):
        run(create_op(op("reshape", "x", "y", shape=[-1])), scope | {"unread": "anything"})
