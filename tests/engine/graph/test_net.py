import numpy as np
import pytest
from support import op

from paddle_netop.engine import InputError, NetOp, create_op, run, single_assignment


def chain():
    net = NetOp()
    net.append(create_op(op("tanh", "h", "y")))
    net.insert(0, create_op(op("mul", "x w", "h")))
    return net


def test_sealing_finds_inputs_outputs_and_temporaries():
    net = NetOp([chain().seal(), create_op(op("add_two", "y b", "z"))]).seal()
    assert (net.inputs, net.outputs, net.temporaries) == (
        ("x", "w", "b"),
        ("h", "y", "z"),
        ("h", "y"),
    )


def test_a_sealed_net_cannot_change():
    with pytest.raises(InputError, match="sealed"):
        chain().seal().append(create_op(op("tanh", "y", "z")))


def test_an_unsealed_net_cannot_be_nested_or_run():
    with pytest.raises(InputError, match="seal"):
        NetOp([chain()])
    with pytest.raises(InputError, match="seal"):
        run(chain(), {})


def test_inserting_beyond_the_end_is_refused():
    with pytest.raises(InputError, match="position 3"):
        chain().insert(3, create_op(op("tanh", "y", "z")))


def test_both_argument_forms_mean_the_same():
    by_slot = create_op(op("fc", {"X": ["a", "b"], "W": ["v", "w"], "b": "c"}, {"Out": "y"}))
    flat = create_op(op("fc", "a b v w c", "y", input_format=[0, 2, 4, 5]))
    assert [(o.type, o.inputs) for o in flat.ops] == [(o.type, o.inputs) for o in by_slot.ops]
    assert [o.type for o in flat.ops] == ["mul", "mul", "add", "rowwise_add"]


@pytest.mark.parametrize("inputs", ["x f", "x f @EMPTY@", {"X": "x", "Filter": ["f"]}])
def test_an_optional_slot_may_be_left_empty(inputs):
    conv = create_op(op("conv2d", inputs, "y"))
    assert (conv.input("Filter"), conv.input("Bias"), conv.input_format) == (
        "f",
        None,
        [0, 1, 2, 2],
    )


def test_later_writes_are_renamed_around_names_in_use():
    ops = [op("tanh", "h", "h"), op("tanh", "h", "h@1"), op("add_two", "h h@1", "h")]
    net = single_assignment(NetOp(map(create_op, ops)).seal())
    assert [(o.inputs, o.outputs) for o in net.ops] == [
        (["h"], ["h@2"]),
        (["h@2"], ["h@1"]),
        (["h@2", "h@1"], ["h@3"]),
    ]


def test_a_scope_gets_the_last_value_and_its_input_is_left_alone():
    x = np.array([1.0, 2.0])
    scope = {"x": x}
    run(NetOp(create_op(op("add_two", "x x", "x")) for _ in range(3)).seal(), scope)
    assert (scope["x"].tolist(), x.tolist()) == ([8, 16], [1, 2])
