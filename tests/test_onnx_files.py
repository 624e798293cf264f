"""Loading: weights in other files, models that hal can't run, and damaged ones."""

import contextlib
import os
import pickle

import numpy as np
import onnx
import pytest

import hal.onnx
from hal.onnx import ModelError, UnsupportedError
from tests.onnx_models import floats, model_of

WEIGHT, X = floats(3, 40), floats(1, 3)


def product():
    return model_of("g (float[n, 3] x) => (y) { t = MatMul (x, w)  y = Softmax <axis = 0> (t) }", w=WEIGHT)


def saved(folder, location, **more):
    """A model whose weight is said to be at `location`."""
    model = model_of("g (float[n, 3] x) => (y) { y = MatMul (x, w) }", w=WEIGHT)
    (tensor,) = model.graph.initializer
    onnx.external_data_helper.set_external_data(tensor, str(location), **more)
    tensor.ClearField("raw_data")
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_runs(path):
    np.testing.assert_allclose(hal.onnx.load(path).run({"x": X})[0], X @ WEIGHT, atol=1e-6)


def test_weights_in_a_file_beside_the_model(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(b"abc" + WEIGHT.tobytes() + b"more")
    assert_runs(str(saved(tmp_path, "data/w.bin", offset=3, length=WEIGHT.nbytes)))
    monkeypatch.chdir(tmp_path)
    assert_runs("model.onnx")
    with pytest.raises(ModelError, match="must be loaded by its path"):
        hal.onnx.load((tmp_path / "model.onnx").read_bytes())


def test_a_model_and_weights_that_are_links_into_one_folder(tmp_path):
    saved(tmp_path / "blobs", "model.data").rename(tmp_path / "blobs/1")
    WEIGHT.tofile(tmp_path / "blobs/2")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot/model.data").symlink_to("../blobs/2")
    assert_runs(tmp_path / "snapshot/model.onnx")


@pytest.mark.parametrize("location", ["../w.bin", "{}/w.bin", "link", "up/w.bin", "../model-2/w.bin"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    path = saved(tmp_path / "model", location.format(tmp_path))
    (tmp_path / "model-2").mkdir()
    for folder in (tmp_path, tmp_path / "model-2"):
        WEIGHT.tofile(folder / "w.bin")
    (path.parent / "link").symlink_to(tmp_path / "w.bin")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(ModelError, match="outside the model's folder"):
        hal.onnx.load(path)


@pytest.mark.parametrize(
    ("location", "more", "message"),
    [
        ("gone.bin", {}, "'gone.bin' is missing"),
        (".", {}, "is missing"),
        ("short.bin", {"length": 480}, "bytes 0 to 480 of 'short.bin', which has 100"),
        ("short.bin", {}, "the tensor 'w' can't be read"),
        ("short.bin", {"offset": 200}, "which has 100"),
    ],
)
def test_missing_weights(tmp_path, location, more, message):
    (tmp_path / "short.bin").write_bytes(bytes(100))
    with pytest.raises(ModelError, match=message):
        hal.onnx.load(saved(tmp_path, location, **more))


def test_everything_missing_is_named_at_load():
    model = model_of(
        """g (float[2] x, bool c, string[1] s) => (y) {
            a = vendor.Magic (x)  b = StringNormalizer (s)  n = Cast <to = 22> (x)
            y = If (c) <then_branch = t () => (r) { r = vendor.Deep (a) },
                else_branch = e () => (r) { r = my.F (a) }> }
        <domain: "my", opset_import: ["" : 21]> F (x) => (y) { y = Nonesuch (x) }""",
        21,
        ', "vendor" : 1, "my" : 1',
    )
    with pytest.raises(UnsupportedError) as caught:
        hal.onnx.load(model)
    missing = (
        "Nonesuch",
        "StringNormalizer",
        "int4 tensors",
        "string tensors",
        "vendor.Deep",
        "vendor.Magic",
    )
    assert caught.value.missing == pickle.loads(pickle.dumps(caught.value)).missing == missing
    assert str(caught.value).endswith(", ".join(missing)) and isinstance(caught.value, hal.Error)


@pytest.mark.parametrize(("opset", "message"), [(6, "Add of opset 6"), (999, "opset 999")])
def test_opsets_that_are_too_old_or_too_new(opset, message):
    with pytest.raises(UnsupportedError, match=message):
        hal.onnx.load(model_of("g (float[2] x) => (y) { y = Add (x, x) }", opset))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add (x, z)", "uses the value 'z', which nothing defines"),
        ("z = Neg (x)", "uses the value 'y'"),
        ("y = Neg (x)  y = Abs (x)", "'y' is defined twice"),
        ("y = Neg (z)  z = Neg (y)", "depends on its own result"),
        ("y = Add (x)", "can't have 1 inputs"),
        ("y = Concat (x, x)", "lacks its attribute 'axis'"),
        ("y = Softmax <axis = 1.5> (x)", "attribute 'axis'"),
        ("y = Gelu (x)", "opset 18 has no such operator"),
    ],
)
def test_graphs_that_break_the_rules(body, message):
    with pytest.raises(ModelError, match=message):
        hal.onnx.load(model_of(f"g (float[2] x) => (y) {{ {body} }}"))


def test_nodes_out_of_order():
    model = hal.onnx.load(model_of("g (float[2] x) => (y) { y = Neg (z)  z = Abs (x) }"))
    assert model.run({"x": [-1, 2]})[0].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut short"),
        (b"<!DOCTYPE html><html>Not found</html>", "another format"),
        (b"PK\3\4" + bytes(60), "another format"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    ],
)
def test_files_that_are_no_models(tmp_path, data, message):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=f"m.onnx is not a valid ONNX model: .*{message}"):
        hal.onnx.load(tmp_path / "m.onnx")


def test_a_file_cut_anywhere():
    data = product().SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ModelError):
            hal.onnx.load(data[:length])


def test_a_changed_byte_gives_a_model_or_one_of_the_two_errors():
    data, rng, loaded = product().SerializeToString(), np.random.default_rng(0), []
    count = int(os.environ.get("ONNX_DAMAGES", 3000))
    for at, byte in zip(rng.integers(len(data), size=count), rng.integers(256, size=count)):
        with contextlib.suppress(ModelError, UnsupportedError):
            loaded.append(hal.onnx.load(data[:at] + bytes([byte]) + data[at + 1 :]).outputs)
    assert 0 < len(loaded) < count
