"""`gradcheck` takes arrays as they come, and looks only at the gradients that were asked for."""

import ml_dtypes
import numpy as np
import pytest

from paddle_netop.engine import InputError, gradcheck


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


FORMS = {
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "column-major": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "unaligned and read-only": unaligned,
    "big-endian column-major": lambda x: x.astype(x.dtype.newbyteorder(">"), order="F"),
}
SHAPES = [(3, 2), (300, 40)]


def values(shape, dtype):
    return np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)


def check(x, w, slip=1.0, form=lambda x: x, **options):
    """Of x²w. What the two functions return is in `form` too."""

    def backward(x, w, dy):
        return form(x.dtype.type(2 * slip) * x * w * dy), form(x * x * dy)

    return gradcheck(lambda x, w: form(x * x * w), [x, w], backward, **options)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_byte_order_and_layout_change_nothing_in_the_report(form, dtype, shape):
    x, w = values(shape, dtype)
    for slip, verdict in (1, "pass"), (1.01, "fail"):
        report = check(form(x), form(w), slip, form)
        assert (report.verdict, str(report)) == (verdict, str(check(x, w, slip)))


@pytest.mark.parametrize("shape", [(), *SHAPES])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.longdouble, ">f2", ">g"])
def test_every_float_width_is_checked(dtype, shape):
    x, w = values(shape, dtype)
    right, wrong = check(x, w), check(x, w, slip=1.5)
    assert right and [entry.verdict for entry in wrong.inputs] == ["fail", "pass"], str(right)
    assert {entry.dtype for entry in right.inputs} == {np.dtype(dtype).name}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.longdouble])
def test_every_float_width_is_compared_with_a_reference(dtype):
    x, w = values((3, 2), dtype)
    reference = lambda x, w: x * x * w, lambda x, w, dy: (2 * x * w * dy, x * x * dy)
    assert check(x, w, reference=reference)
    assert check(x, w, slip=1.5, reference=reference).verdict == "fail"


@pytest.mark.parametrize("dtype", ["float16", "float32", ">f4"])
@pytest.mark.parametrize("faulty", ["forward", "backward"])
def test_a_fault_in_the_given_type_alone_is_not_excused_by_float64(faulty, dtype):
    def factor(part, x):
        return 1.2 if part == faulty and x.itemsize < 8 else 1

    def backward(x, dy):
        return factor("backward", x) * dy * np.cos(x)

    x = values((30, 40), dtype)[0]
    assert gradcheck(lambda x: factor("forward", x) * np.sin(x), [x], backward).verdict == "fail"


def test_a_broadcast_input_has_a_gradient_for_each_element():
    x, w = values((3, 2), "f8")
    row = np.broadcast_to(x[0], x.shape)
    assert str(check(row, w, slip=1.01)) == str(check(row.copy(), w, slip=1.01))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_a_float8_input_passes_through_and_is_refused_if_wanted(dtype):
    x, w = values((3, 2), "f4")
    pair = lambda x, w: x * w.astype("f4"), lambda x, w, dy: (dy * w.astype("f4"), None)
    report = gradcheck(pair[0], [x, w.astype(dtype)], pair[1])
    assert report and "input 1 (passed as it is)" in report.unchecked
    with pytest.raises(InputError, match=r"input 1 is float8.*at least 16 bits"):
        gradcheck(pair[0], [x, w.astype(dtype)], pair[1], wrt=1)


UNWANTED = {
    "missing": lambda dy: None,
    "no array": lambda dy: NotImplemented,
    "misshapen": lambda dy: np.ones(7),
    "NaN": lambda dy: dy * np.nan,
    "complex": lambda dy: dy * 1j,
    "random": lambda dy: np.random.default_rng().random(dy.shape),
    "swayed by dy's layout": lambda dy: dy * dy.strides[0],
}


@pytest.mark.parametrize("with_reference", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("unwanted", UNWANTED.values(), ids=UNWANTED)
def test_wrt_ignores_a_gradient_that_was_not_asked_for(unwanted, dtype, with_reference):
    def checked(slip):
        def backward(x, w, dy):
            return unwanted(dy), slip * dy * x

        reference = np.multiply, lambda x, w, dy: (unwanted(dy), dy * x)
        options = {"wrt": 1, "reference": reference if with_reference else None}
        return gradcheck(np.multiply, list(values((5, 4), dtype)), backward, **options)

    right = checked(1)
    assert right and "input 0" in right.unchecked, str(right)
    assert checked(1.01).verdict == "fail"
