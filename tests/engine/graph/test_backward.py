import numpy as np
import pytest
from support import op

from paddle_netop.engine import InputError, NetOp, backward, create_op, grad_op, run
from paddle_netop.kernels import Slot, operator


def net(*ops):
    return {"type": "net", "ops": list(ops)}


def fc(x, w, b, out, activation="sigmoid"):
    return op(
        "fc", {"X": x, "W": w, **({"b": b} if b else {})}, {"Out": out}, activation=activation
    )


def types(op):
    return [child.type for child in op.ops]


def test_one_op_gives_one_grad_op():
    grad = backward(create_op(op("rowwise_add", "x b", "y")))
    assert grad.type == "rowwise_add_grad"
    assert list(grad.input_slots) == ["X", "b", "Out", "Out@GRAD"]
    assert grad.inputs == ["@EMPTY@", "b", "@EMPTY@", "y@GRAD"]
    assert grad.outputs == ["x@GRAD", "b@GRAD"]
    assert grad.output("b@GRAD") == "b@GRAD"


@pytest.mark.parametrize("no_grad", [{"x", "b"}, {"y"}])
def test_no_wanted_gradient_gives_an_empty_net(no_grad):
    grad = backward(create_op(op("rowwise_add", "x b", "y")), no_grad)
    assert isinstance(grad, NetOp)
    assert grad.ops == ()


def test_an_unwanted_gradient_is_empty():
    grad = backward(create_op(op("mul", "a b", "y")), {"a"})
    assert (grad.type, grad.outputs) == ("mul_grad", ["@EMPTY@", "b@GRAD"])


def test_fc_is_mirrored():
    with_bias, without = (backward(create_op(fc("x", "w", b, "y"))) for b in ("b", None))
    assert types(with_bias) == ["sigmoid_grad", "rowwise_add_grad", "mul_grad"]
    assert types(without) == ["sigmoid_grad", "mul_grad"]


def test_a_frozen_input_gets_no_gradient():
    grad = backward(create_op(net(fc("x", "w1", "b1", "h"), fc("h", "w2", "b2", "y"))), {"x"})
    assert {f"{name}@GRAD" for name in ("w1", "b1", "w2", "b2", "h")} <= set(grad.outputs)
    assert "x@GRAD" not in grad.outputs


def test_a_frozen_value_passes_no_gradient_on():
    layers = [fc(f"h{i}", f"w{i}", f"b{i}", f"h{i + 1}") for i in range(3)]
    grad = backward(create_op(net(*layers)), {"h2"})
    assert [len(layer.ops) for layer in grad.ops] == [3, 0, 0]


def test_a_shared_weight_is_summed_after_its_last_writer():
    forward = create_op(net(op("mul", "x w", "h"), op("mul", "h w", "y")))
    grad = backward(forward)
    assert types(grad) == ["mul_grad", "mul_grad", "add"]
    assert grad.ops[2].input("X") == ["w@GRAD@RENAME@0@0", "w@GRAD@RENAME@0@1"]
    assert grad.ops[2].output("Out") == "w@GRAD"
    assert backward(forward).outputs == grad.outputs


def test_the_sum_is_in_the_innermost_net_that_holds_every_writer():
    inner = net(op("mul", "x w", "a"), net(op("mul", "a w", "b")))
    grad = backward(create_op(net(op("tanh", "u", "x"), inner, op("tanh", "b", "y"))))
    assert types(grad) == ["tanh_grad", "net", "tanh_grad"]
    assert types(grad.ops[1]) == ["net", "mul_grad", "add"]


def test_a_sum_comes_before_the_grad_op_that_reads_it():
    inner = net(op("tanh", "x", "h"), op("sigmoid", "h", "a"))
    grad = backward(create_op(net(inner, op("add_two", "a h", "y"))))
    assert types(grad.ops[1]) == ["sigmoid_grad", "add", "tanh_grad"]


def test_an_unsupplied_output_gradient_is_zeros():
    grad = backward(create_op(op("split", "x", "y z", sections=[1, 1])), {"z"})
    assert types(grad) == ["fill_zeros_like", "split_grad"]
    assert (grad.ops[0].inputs, grad.ops[0].outputs) == (["z"], ["z@ZERO"])
    assert grad.ops[1].input("Out@GRAD") == ["y@GRAD", "z@ZERO"]


def test_formats_are_rebuilt():
    @operator(["A", Slot("B", variadic=True), "C"], ["Y", Slot("Z", variadic=True)])
    def many(a, bs, c, *, gain: float = 1.0): ...

    many.backward(lambda *arguments: None)
    formats = {"input_format": [0, 1, 4, 5], "output_format": [0, 1, 3]}
    grad = grad_op(create_op(op("many", "a b1 b2 b3 c", "y z1 z2", gain=2, **formats)))
    assert grad.input_format == [0, 1, 4, 5, 6, 8, 9, 11]
    assert grad.output_format == [0, 1, 4, 5]
    assert grad.input("B") == ["b1", "b2", "b3"]
    assert grad.input("Z") == ["@EMPTY@"] * 2
    assert grad.attrs == {"gain": 2.0}


def test_only_what_leads_to_the_loss_is_differentiated():
    forward = create_op(net(op("tanh", "x", "a"), op("sigmoid", "x", "b"), op("mean", "a", "loss")))
    assert [leaf.type for leaf in backward(forward, loss="loss").leaves()] == [
        "mean_grad",
        "tanh_grad",
    ]
    assert set(backward(forward).inputs) >= {"loss@GRAD", "b@GRAD"}


def test_a_grad_op_is_not_differentiated():
    with pytest.raises(InputError, match="cannot be differentiated again"):
        backward(backward(create_op(op("tanh", "x", "y"))))


def test_an_overwriting_net_must_be_renamed_first():
    with pytest.raises(InputError, match="'h' is overwritten"):
        backward(create_op(net(op("tanh", "x", "h"), op("tanh", "h", "h"))))


def test_forward_and_backward_run_on_a_scope():
    x, w = np.arange(6.0).reshape(2, 3), np.ones((3, 3))
    forward = create_op(net(op("mul", "x w", "h"), op("mul", "h w", "y")))
    scope = {"x": x, "w": w, "y@GRAD": np.ones((2, 3))}
    run(forward, scope)
    run(backward(forward), scope)
    np.testing.assert_array_equal(scope["y"], x @ w @ w)
    ones = np.ones((2, 3))
    np.testing.assert_array_equal(scope["w@GRAD"], (x @ w).T @ ones + x.T @ ones @ w.T)
