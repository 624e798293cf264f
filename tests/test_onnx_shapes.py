"""Dynamic axes: one trace serves many sizes, and never one that it doesn't fit."""

import io
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download

import hal.onnx
from tests.onnx_models import assert_same, check, floats, model_of, reference

FREE = (0, 0)  # no trace and no compile


def exported(module, example, axes, opset):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            example,
            file,
            input_names=list(axes),
            dynamic_axes=axes,
            opset_version=opset,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = torch.nn.Embedding(50, 16), torch.nn.Parameter(torch.randn(32, 16))
        self.norm, self.qkv = torch.nn.LayerNorm(16), torch.nn.Linear(16, 48)

    def forward(self, ids, mask, keys, values):
        (batch, new), past = ids.shape, keys.shape[2]
        x = self.words(ids) + self.places[past : past + new]
        q, k, v = self.qkv(self.norm(x)).view(batch, new, 6, 8).transpose(1, 2).chunk(3, 1)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        is_seen = (torch.arange(past + new) <= past + torch.arange(new)[:, None]) & (mask[:, None, None] > 0)
        weights = (q @ keys.transpose(2, 3)).masked_fill(~is_seen, -1e9).softmax(-1)
        return (
            torch.nn.functional.gelu((weights @ values).transpose(1, 2).reshape(batch, new, -1)),
            keys,
            values,
        )


@pytest.mark.parametrize("opset", [11, 17])
def test_a_decoder_with_a_cache(opset):
    def feeds(batch, past, new):
        ids = np.arange(batch * new).reshape(batch, new) % 50
        return (
            ids,
            np.ones((batch, past + new), "int64"),
            floats(batch, 2, past, 8),
            -floats(batch, 2, past, 8),
        )

    cache = {0: "batch", 2: "past"}
    axes = {
        "ids": {0: "batch", 1: "new"},
        "mask": {0: "batch", 1: "past + new"},
        "keys": cache,
        "values": cache,
    }
    model = exported(Decoder(), tuple(map(torch.from_numpy, feeds(2, 3, 4))), axes, opset)
    runs = [(2, 0, 5), (2, 5, 1), (2, 6, 1), (3, 16, 1), (3, 0, 8), (8, 8, 1)]
    assert check(model, [feeds(*run) for run in runs]) == [(1, 1)] * 2 + [FREE] * 4


def test_a_cache_can_stay_on_the_device():
    model = hal.onnx.load(
        model_of("g (float[n] past, float[1] x) => (y) { y = Concat <axis = 0> (past, x) }")
    )
    past = np.zeros(0, "float32")
    for i in range(5):
        (past,) = model.run_on_device({"past": past, "x": [i]})
    assert isinstance(past, hal.Buffer) and past.numpy().tolist() == [0, 1, 2, 3, 4]


def test_float_arithmetic_on_sizes_stays_on_the_host():
    model = model_of(
        """g (float[1, 1, n] x) => (y, z) {
            s = Shape (x)  f = Cast <to = 1> (s)  m = Mul (f, scales)  c = Ceil (m)  i = Cast <to = 7> (c)
            y = Resize <mode = "linear"> (x, , , i)
            z = Resize <mode = "linear"> (x, , scales) }""",
        scales=np.float32([1, 1, 0.7]),
    )
    assert check(model, [[floats(1, 1, n)] for n in (9, 10, 23, 30)]) == [(1, 1), FREE, FREE, FREE]


def test_sizes_that_are_data_become_symbols():
    model = model_of(
        """g (float[n] x, int64[1] rows) => (picked, steps, tiled) {
            zero = Constant <value_float = 0.0> ()  one = Constant <value_float = 1.0> ()
            above = Greater (x, zero)  picked = Compress (x, above)
            total = ReduceSum <keepdims = 0> (picked)  steps = Range (zero, total, one)
            count = Shape (picked)  shape = Concat <axis = 0> (rows, count)
            tiled = Expand (picked, shape) }"""
    )
    runs = [
        (np.arange(-3, n, dtype="float32"), [rows]) for n, rows in [(4, 2), (6, 5), (7, 3), (0, 2), (2, 1)]
    ]
    assert check(model, runs)[1:3] == [FREE, FREE]


def test_a_dynamic_axis_may_broadcast_or_agree_or_neither():
    model = model_of("g (float[a] x, float[b] y) => (z) { z = Add (x, y) }")
    check(model, [(floats(a), floats(b)) for a, b in [(3, 3), (1, 4), (4, 1), (5, 5), (0, 1), (0, 0)]])
    loaded = hal.onnx.load(model)
    loaded.run({"x": floats(3), "y": floats(3)})
    with pytest.raises(ValueError, match=r"Add node 'z', given float32\[3\], float32\[4\]"):
        loaded.run({"x": floats(3), "y": floats(4)})


def random_program(rng):
    """Steps that keep a matrix a matrix, with arguments that are computed from its shape."""
    lines, weights = [], {}

    def new(op, *inputs):
        lines.append(f"v{len(lines)} = {op} ({', '.join(inputs)})")
        return f"v{len(lines) - 1}"

    def number(*values):
        weights[name := f"w{len(weights)}"] = np.array(values, "int64")
        return name

    def size(x):
        n = new("Gather", new("Shape", x), number(rng.integers(-2, 2)))
        n = new(
            rng.choice(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"]),
            n,
            number(rng.choice([-3, -1, 1, 2, 5])),
        )
        return n if rng.integers(3) else number(rng.choice([-9, -2, 0, 1, 4, 2**40]))

    def count(x):
        return new("Min", new("Abs", size(x)), number(4))

    x = "x"
    for _ in range(4):
        axis = int(rng.integers(2))
        match rng.integers(7):
            case 0 | 1:
                x = new("Slice", x, size(x), size(x), number(axis), number(rng.choice([1, 1, 2, -1, -3])))
            case 2:
                x = new("Pad", x, new("Concat <axis = 0>", count(x), count(x)), "", number(axis))
            case 3:
                x = new(f"Concat <axis = {axis}>", x, new("Neg", x))
            case 4:
                shape = new("Gather", new("Shape", x), number(1, 0))
                x = new("Add", new("Reshape <allowzero = 1>", x, shape), new("Transpose", x))
            case 5:
                x = new("Tile", x, new("Concat <axis = 0>", *[count(x), number(1)][:: 1 - 2 * axis]))
            case _:
                x = new("Add", x, new("ReduceSum", x, number(axis)))
    return model_of(f"g (float[a, b] x) => ({x}) {{ {' '.join(lines)} }}", **weights)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ONNX_PROGRAMS", 8))))
def test_random_shape_arithmetic(seed):
    rng = np.random.default_rng(seed)
    check(random_program(rng), [[floats(*rng.integers(1, 12, 2))] for _ in range(5)], 1e-4)


@pytest.mark.parametrize(
    "step",
    [
        'MaxPool <kernel_shape = [3], strides = [2], auto_pad = "SAME_UPPER"> (x)',
        "AveragePool <kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1, count_include_pad=1> (x)",
        'Conv <strides = [2], auto_pad = "SAME_LOWER"> (x, w)',
        "ConvTranspose <strides = [2], pads = [1, 1]> (x, w)",
        'Pad <mode = "reflect"> (x, pads)',
        "Softmax <axis = 1> (x)",
    ],
)
def test_windows_over_a_dynamic_axis(step):
    model = model_of(
        f"g (float[1, 2, n] x) => (y) {{ y = {step} }}", 11, w=floats(2, 2, 4), pads=[0, 0, 2, 0, 0, 1]
    )
    assert check(model, [[floats(1, 2, n)] for n in (6, 7, 8, 12, 13, 14)])[3:] == [FREE] * 3


@pytest.mark.parametrize(
    ("kind", "gates", "more"), [("LSTM", 4, ""), ("GRU", 3, ", linear_before_reset = 1")]
)
def test_recurrent_layers_on_ragged_batches(kind, gates, more):
    model = model_of(
        f"""g (float[t, 3, 4] x, int32[3] lengths) => (y, h) {{
            y, h = {kind} <hidden_size = 5, direction = "bidirectional" {more}> (x, w, r, b, lengths) }}""",
        w=floats(2, 5 * gates, 4),
        r=floats(2, 5 * gates, 5),
        b=floats(2, 10 * gates),
    )
    assert check(model, [(floats(t, 3, 4), np.int32([t, 0, 4])) for t in (6, 19)])[1] == FREE


def test_threads_share_a_model():
    model = model_of("g (float[n] x) => (y) { at = NonZero (x)  y = Gather (x, at) }")
    ours, runs = hal.onnx.load(model), [{"x": np.maximum(floats(n), 0)} for n in range(8, 32)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ours.run, runs))
    session = reference(model)
    assert_same(results, [session.run(None, feeds) for feeds in runs])


def test_minilm_at_any_batch_and_length():
    model, rng = (
        onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
        np.random.default_rng(0),
    )

    def feeds(batch, length):
        mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
        return rng.integers(30522, size=mask.shape), mask.astype("int64"), rng.integers(2, size=mask.shape)

    costs = check(model, [feeds(*sizes) for sizes in [(2, 40), (3, 33), (2, 257), (7, 61)]], 1e-4)
    assert costs == [(1, 1), FREE, FREE, FREE]


def test_attention_with_a_growing_cache():
    model = model_of(
        """g (float[1, n, 16] q, float[1, n, 8] k, bool[n, t] mask, float[1, 2, p, 4] past) => (y, a, b) {
            y, a, b = Attention <q_num_heads = 4, kv_num_heads = 2, is_causal = 1> (q, k, k, mask, past, past)
        }""",
        23,
    )
    runs = [
        (floats(1, n, 16), floats(1, n, 8), floats(n, p + n) > -1, floats(1, 2, p, 4))
        for n, p in [(3, 5), (4, 7), (1, 9), (1, 10)]
    ]
    assert check(model, runs)[1::2] == [FREE, FREE]
