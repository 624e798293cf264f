"""Control flow, feeds, randomness and the standard backend. `tests.onnx_nodes` tests each operator."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import hal.onnx
from hal.onnx import backend
from tests.onnx_models import check, floats, model_of


def test_only_the_chosen_branch_runs_and_the_two_may_differ_in_shape():
    model = model_of(
        """g (float[n] x, int64[1] at) => (y) {
            total = ReduceSum <keepdims = 0> (x)  zero = Constant <value_float = 0.0> ()
            is_positive = Greater (total, zero)
            y = If (is_positive) <
                then_branch = a () => (float[?] t) { t = Gather (x, at) },
                else_branch = b () => (float[?] t) { t = Concat <axis = 0> (x, x) }> }"""
    )
    runs = [
        (sign * np.ones(n, "float32"), [at])
        for sign, n, at in [(1, 3, 2), (-1, 4, 99), (1, 5, 0), (-1, 6, 99)]
    ]
    assert check(model, runs)[2:] == [(0, 0)] * 2


def test_a_loop_that_grows_a_tensor_and_a_sequence_stops_tracing():
    model = model_of(
        """g (int64 most, float limit, float[1, 2] x) => (grown, sums, joined) {
            yes = Constant <value = bool {1}> ()  none = SequenceEmpty ()
            grown, rows, sums = Loop (most, yes, x, none) <body =
                step (int64 i, bool going, float[?, 2] old, seq(float) kept)
                    => (bool more, float[?, 2] new, seq(float) longer, float total) {
                last = Gather (old, i)  mixed = MatMul (last, w)  row = Add (mixed, x)
                new = Concat <axis = 0> (old, row)  longer = SequenceInsert (kept, row)
                total = ReduceSum <keepdims = 0> (new)  more = Less (total, limit) }>
            joined = ConcatFromSequence <axis = 1> (rows) }""",
        w=np.float32([[0.5, 0.1], [0.2, 0.5]]),
    )
    x = np.ones((1, 2), "float32")
    costs = check(
        model, [(most, np.float32(limit), x) for most, limit in [(5, 1e9), (7, 1e9), (25, 1e9), (99, 50)]]
    )
    assert costs[2:] == [(0, 0)] * 2


def test_a_loop_of_no_steps():
    model = model_of(
        """g (int64 n, float[2] x) => (y, all) {
            y, all = Loop (n, , x) <body =
                step (int64 i, bool c, float[2] a) => (bool d, float[2] b, float[2] e) {
                d = Identity (c)  b = Add (a, a)  e = Neg (a) }> }"""
    )
    check(model, [(0, floats(2)), (3, floats(2))])


def test_a_scan_along_other_axes_and_backwards():
    model = model_of(
        """g (float[2] start, float[2, t] x) => (last, all) {
            last, all = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1],
                scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
                body = step (float[2] a, float[2] b) => (float[2] c, float[2] d) {
                    c = Sub (b, a)  d = Mul (c, b) }> }"""
    )
    check(model, [(floats(2), floats(2, t)) for t in (3, 70)])


def test_functions_take_attributes_and_nest():
    model = model_of(
        """g (float[3] x) => (y) { y = my.Twice <slope = 0.5> (x) }
        <domain: "my", opset_import: ["" : 18, "my" : 1]>
        Twice <slope> (x) => (y) { t = my.Once <a: float = @slope> (x)  y = my.Once (t) }
        <domain: "my", opset_import: ["" : 18]>
        Once <a: float = 0.25> (x) => (y) { y = LeakyRelu <alpha: float = @a> (x) }""",
        imports=', "my" : 1',
    )
    assert hal.onnx.load(model).run({"x": [-8, 0, 8]})[0].tolist() == [-1, 0, 8]


@pytest.mark.parametrize("kinds", [("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8")])
def test_integer_products_with_zero_points(kinds):
    rng = np.random.default_rng(0)
    a, b, a_zero, b_zero = (
        rng.integers(0, 256, shape).astype(kind)
        for shape, kind in zip([(2, 5, 37), (37, 9), (), (9,)], kinds * 2)
    )
    model = model_of(
        f"g ({kinds[0]}[2, 5, 37] a) => (y) {{ y = MatMulInteger (a, b, p, q) }}", b=b, p=a_zero, q=b_zero
    )
    (y,) = hal.onnx.load(model).run({"a": a})
    np.testing.assert_array_equal(y, (a.astype("int32") - a_zero) @ (b.astype("int32") - b_zero), strict=True)


def test_4_bit_weights():
    codes, scales = np.arange(-8, 8).reshape(4, 4), floats(2, 4)
    text = """g (float[1, 4] x) => (y) {
        w = DequantizeLinear <axis = 0, block_size = 2> (q, s)  y = MatMul (x, w) }"""
    model = model_of(text, 21, q=codes.astype(ml_dtypes.int4), s=scales)
    (y,) = hal.onnx.load(model).run({"x": floats(1, 4)})
    np.testing.assert_allclose(y, floats(1, 4) @ (codes * scales.repeat(2, 0)), rtol=1e-5)


def test_operators_of_old_opsets():
    model = model_of(
        """g (float[1, 1, 3, 4] x) => (y) {
            a = Slice <starts = [1], ends = [9], axes = [3]> (x)  b = Clip <min = -0.5> (a)
            c = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 1], value = 2.0> (b)
            d = Upsample <mode = "linear"> (c, s)  y = Upsample (d, s) }""",
        9,
        s=np.float32([1, 1, 2, 1.5]),
    )
    check(model, [[floats(1, 1, 3, 4)]])


NOISE = """g (float[4000] x) => (a, b, c) {
    a = RandomNormalLike <mean = 3.0> (x)  b = RandomUniformLike (x)  c = Bernoulli (x) }"""


def test_random_numbers_are_new_in_each_run_and_follow_the_seed():
    feeds = {"x": np.full(4000, 0.25, "float32")}
    model, twin = (hal.onnx.load(model_of(NOISE), seed=1) for _ in range(2))
    first, second = np.array(model.run(feeds)), np.array(model.run(feeds))
    np.testing.assert_array_equal(first, twin.run(feeds))
    np.testing.assert_allclose([first.mean(1), first.var(1)], [[3, 0.5, 0.25], [1, 1 / 12, 3 / 16]], rtol=0.1)
    assert abs(np.corrcoef([*first, *second]) - np.eye(6)).max() < 0.06


def test_dropout_in_training_and_multinomial():
    model = model_of(
        """g (float[4000] x) => (y, mask, picks) {
            y, mask = Dropout (x, ratio, yes)  picks = Multinomial <sample_size = 4000> (logits) }""",
        ratio=np.float32(0.75),
        yes=True,
        logits=np.float32([[0, -np.inf, np.log(3)]]),
    )
    y, mask, picks = hal.onnx.load(model, seed=0).run({"x": np.ones(4000, "float32")})
    np.testing.assert_array_equal(y, 4 * mask)
    np.testing.assert_allclose([mask.mean(), *np.bincount(picks[0]) / 4000], [0.25, 0.25, 0, 0.75], rtol=0.1)


def test_the_backend_draws_random_numbers_only_with_a_seed():
    with pytest.raises(hal.onnx.UnsupportedError, match=r"Bernoulli.*RandomNormalLike.*seed"):
        backend.prepare(model_of(NOISE))
    assert backend.prepare(model_of(NOISE), seed=0).run(np.ones(4000, "float32"))["c"].all()


def test_the_standard_backend():
    model = model_of("g (float[2] x, float[2] y) => (z) { z = Sub (x, y) }")
    x, y = np.float32([5, 7]), np.float32([1, 2])
    node = onnx.helper.make_node("Sub", ["x", "y"], ["z"])
    assert backend.supports_device("CPU") and not backend.supports_device("ABACUS")
    assert backend.is_compatible(model) and not backend.is_compatible(model_of("g (string[1] x) => (x) {}"))
    assert backend.prepare(model).run({"y": y, "x": x})["z"].tolist() == [4, 5]
    assert (
        backend.run_model(model, [x, y])[0].tolist() == backend.run_node(node, [x, y])[0].tolist() == [4, 5]
    )


def test_a_weight_that_is_also_an_input_can_be_fed():
    model = hal.onnx.load(
        model_of("g (float[2] x, float[2] w) => (y) { y = Mul (x, w) }", w=np.float32([2, 3]))
    )
    assert list(model.inputs) == ["x"]
    for feeds, expected in [({}, [2, 3]), ({"w": [5, 6]}, [5, 6]), ({}, [2, 3])]:
        assert model.run({"x": [1, 1], **feeds})[0].tolist() == expected


def test_results_share_no_memory():
    model = hal.onnx.load(model_of("g (float[2] x) => (x, w, y, y) { y = Neg (x) }", w=np.float32([2, 3])))
    x = np.float32([1, 2])
    for _ in range(2):
        for result, expected in zip(model.run({"x": x}), [[1, 2], [2, 3], [-1, -2], [-1, -2]], strict=True):
            assert result.tolist() == expected
            result[:] = 0


@pytest.mark.parametrize("rows", [2, 99])
def test_feeds_of_any_layout(rows):
    model, x = hal.onnx.load(model_of("g (float[n, 3] x) => (y) { y = Neg (x) }")), floats(rows, 3)
    for given in (
        np.asfortranarray(x),
        x.astype(">f4"),
        x[::-1].copy()[::-1],
        x.tolist(),
        hal.array_api.asarray(x),
    ):
        np.testing.assert_array_equal(model.run({"x": given})[0], -x, strict=True)


@pytest.mark.parametrize(
    ("feeds", "error", "message"),
    [
        ({}, ValueError, "needs a value for 'ids'"),
        ({"ids": [[0, 1]], "mask": 1}, ValueError, r"no input 'mask'; it takes \['ids'\]"),
        ([[0, 1]], TypeError, "feeds are a dict"),
        ({"ids": None}, ValueError, "'ids' can't be None"),
        ({"ids": np.int32([[0, 1]])}, TypeError, "'ids' must have dtype int64, not int32"),
        ({"ids": [[0.5, 1]]}, TypeError, "'ids' must have dtype int64, not float64"),
        ({"ids": [["a", "b"]]}, TypeError, "'ids' must have dtype int64"),
        ({"ids": [0, 1]}, ValueError, r"'ids' must have shape \('n', 2\), not \(2,\)"),
        ({"ids": [[0, 1, 2]]}, ValueError, "'ids' must have shape"),
        ({"ids": [[0, 3]]}, IndexError, "out of bounds"),
    ],
)
def test_bad_feeds(feeds, error, message):
    model = hal.onnx.load(
        model_of("g (int64[n, 2] ids) => (y) { y = Gather (w, ids) }", w=np.float32([5, 6, 7]))
    )
    with pytest.raises(error, match=message):
        model.run(feeds)
    assert model.run({"ids": [[-1, 0]]})[0].tolist() == [[7, 5]]


def test_batch_normalization_of_each_element_in_opset_7():
    model = model_of(
        "g (float[n, 3, 4] x) => (y) { y = BatchNormalization <spatial = 0> (x, w, b, b, v) }",
        opset=7,
        w=floats(3, 4),
        b=floats(4, 3).T,
        v=floats(3, 4) ** 2,
    )
    check(model, [[floats(2, 3, 4)], [floats(5, 3, 4)]])


def test_importing_hal_imports_no_onnx():
    code = "import sys, hal; assert 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
