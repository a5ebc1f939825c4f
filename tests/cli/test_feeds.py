import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import document, op, write_json

from paddle_netop.engine.io.feedfile import read_tensors

TABLE, IDS = np.arange(6.0).reshape(3, 2), np.array([2, 0])


@pytest.fixture
def run(cli):
    variables = {"table": [3, 2], "ids": {"shape": [None], "dtype": "int64", "range": [0, 3]}}
    write_json("net.json", document(variables, [op("lookup_table", "table ids", "y")]))
    return lambda *feeds: cli("paddle-run net.json --json", *(f"--feed={feed}" for feed in feeds))


def assert_looked_up(outcome):
    assert outcome.json["outputs"]["y"]["values"] == [[4, 5], [0, 1]]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("floats", "integers"), [("f2", "u1"), (">f8", ">i4"), ("i2", "f4"), ("g", "u8")]
)
def test_any_width_order_or_compression(run, save, floats, integers):
    save("feed.npz", table=np.asfortranarray(TABLE, floats), ids=IDS.astype(integers))
    assert_looked_up(run("feed.npz"))


def test_safetensors_and_named_arrays_combine(run):
    save_file({"table": TABLE}, "веса 1.safetensors")
    np.save("a=b.npy", IDS)
    assert_looked_up(run("веса 1.safetensors", "ids=a=b.npy"))


def write_safetensors(path, kind, table):
    entry = {"dtype": kind, "shape": table.shape, "data_offsets": [0, table.nbytes]}
    header = json.dumps({"table": entry}).encode()
    Path(path).write_bytes(len(header).to_bytes(8, "little") + header + table.tobytes())


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("F16", np.float16),
        ("BF16", ml_dtypes.bfloat16),
        ("F8_E4M3", ml_dtypes.float8_e4m3fn),
        ("F8_E5M2", ml_dtypes.float8_e5m2),
    ],
)
def test_narrow_floats_in_safetensors(run, kind, dtype):
    write_safetensors("table.safetensors", kind, TABLE.astype(dtype))
    np.save("ids.npy", IDS)
    assert_looked_up(run("table.safetensors", "ids=ids.npy"))

    width = np.dtype(dtype).itemsize
    every = np.arange(256**width, dtype=f"u{width}").view(dtype)
    write_safetensors("every.safetensors", kind, every)
    found = read_tensors(Path("every.safetensors"))["table"]
    np.testing.assert_array_equal(found.astype("f4"), every.astype("f4"))


def test_an_unused_tensor_gets_a_note(run):
    np.savez("feed.npz", table=TABLE, ids=IDS, comment=np.array("anything"))
    outcome = run("feed.npz")
    assert_looked_up(outcome)
    assert "feed.npz: not used by the net: 'comment'" in outcome.err


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"table": TABLE.T}, "'table' has shape [2, 3], but the net declares [3, 2]"),
        ({"ids": [0.5]}, "'ids': holds 0.5, which int64 cannot represent"),
        ({"table": TABLE + 1e300}, "which float32 cannot represent"),
        ({"table": TABLE * 1j}, "complex128 values, not real numbers"),
        ({"tabel": TABLE}, "did you mean 'table'?"),
        ({"IDS": IDS}, "did you mean 'ids'?"),
        ({"ids": IDS, "ids@OFFSETS": [0, 3]}, "offsets end at 3, but there are 2 rows"),
        ({"ids": np.array([None])}, "pickled objects, which are never loaded"),
    ],
)
def test_a_wrong_tensor_is_refused(run, tensors, message):
    np.savez("feed.npz", **tensors)
    outcome = run("feed.npz")
    assert outcome.status == 2
    assert outcome.err.startswith("error: feed.npz: ")
    assert message in outcome.err


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_damaged_and_pickled_files_are_refused(run):
    np.savez("whole.npz", table=TABLE)
    np.save("whole.npy", TABLE)
    np.save("object.npy", np.array([Trap()]))
    for suffix in "npz", "npy":
        Path(f"cut.{suffix}").write_bytes(Path(f"whole.{suffix}").read_bytes()[:-9])
        Path(f"pickle.{suffix}").write_bytes(pickle.dumps(Trap()))
    Path("cut.safetensors").write_bytes(b"\x50" + bytes(9))
    messages = {
        "cut.npz": "truncated",
        "table=cut.npy": "truncated",
        "cut.safetensors": "cannot be read as safetensors",
        "pickle.npz": "not an .npz archive",
        "table=pickle.npy": "not an .npy array",
        "table=object.npy": "never loaded",
        "whole.npy": "NAME=whole.npy",
        "nothing=whole.npy": "unknown variable 'nothing'",
        "missing.npz": "No such file",
    }
    for feed, message in messages.items():
        outcome = run(feed)
        assert outcome.status == 2
        assert message in outcome.err
    assert not Path("sprung").exists()


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_state_dict_of_paddles_goes_by_either_name(run, protocol):
    tensors = {"layer.weight": np.asfortranarray(TABLE, ">f4"), "ids": IDS}
    names = {"StructuredToParameterName@@": {"layer.weight": "table", "ids": "eager_tmp_0"}}
    Path("m.pdparams").write_bytes(pickle.dumps(tensors | names, protocol))
    assert_looked_up(run("m.pdparams"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"table": Trap()}, 4), "is code, and is never run"),
        (pickle.dumps({"table": np.array([Trap()])}, 4), "holds object values"),
        (pickle.dumps({"model": {"table": TABLE}}, 4), "'model' is no tensor"),
        (pickle.dumps([TABLE], 4), "holds no state dict"),
        (pickle.dumps({"table": TABLE}, 4)[:-9], "truncated"),
    ],
    ids=["code", "objects", "nested", "list", "cut"],
)
def test_nothing_but_tensors_is_read_from_paddles_pickles(run, content, message):
    Path("m.pdparams").write_bytes(content)
    outcome = run("m.pdparams")
    assert outcome.status == 2 and "m.pdparams: " in outcome.err and message in outcome.err
    assert not Path("sprung").exists()
