"""Small ONNX models, written as text, and ONNX Runtime as their reference."""

import numpy as np
import onnx
import onnxruntime

import hal.onnx


def model_of(text, opset=18, imports="", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset} {imports}]> {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()
    )
    return model


def reference(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_same(results, expected, tolerance=1e-5):
    for result, wanted in zip(results, expected, strict=True):
        if isinstance(wanted, list):
            assert_same(result, wanted, tolerance)
        else:
            np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance, strict=True)


def check(model, runs, tolerance=1e-5):
    """Feeds one loaded model each run in turn. Gives the (traces, compiles) that each took."""
    ours, theirs, costs = hal.onnx.load(model), reference(model), []
    for feeds in runs:
        feeds = dict(zip(ours.inputs, map(np.asarray, feeds)))
        before, results, after = hal.metrics(), ours.run(feeds), hal.metrics()
        assert_same(results, theirs.run(None, feeds), tolerance)
        costs.append((after.traces - before.traces, after.compiles - before.compiles))
    return costs


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")
