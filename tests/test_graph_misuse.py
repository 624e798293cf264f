"""Mistakes with hal.Graph and hal.Executable raise, name the cause, and change no buffer."""

import numpy as np
import pytest

import hal


def upload(values):
    return hal.device().upload(np.array(values))


def test_a_bad_index_leaves_the_target_of_an_output_alone():
    g = hal.Graph()
    x, at = g.input((3,), "int64"), g.input((3,), "int64")
    g.output(g.add(g.take(x, at), 1), into=x)
    executable, target = hal.compile(g), upload([1, 2, 3])
    with pytest.raises(IndexError):
        executable.run(target, upload([0, 1, 5]))
    assert target.numpy().tolist() == [1, 2, 3]
    assert executable.run(target, upload([2, 1, 0])) == [target]
    assert target.numpy().tolist() == [4, 3, 2]


def test_an_earlier_bad_index_leaves_the_target_of_an_output_alone():
    lookup, update = hal.Graph(), hal.Graph()
    lookup.output(lookup.take(lookup.constant([1, 2]), lookup.input((1,), "int64")))
    x = update.input((1,), "int64")
    update.output(update.add(x, update.input((1,), "int64")), into=x)
    target = upload([7])
    with pytest.raises(IndexError):
        hal.compile(update).run(target, *hal.compile(lookup).run(upload([2])))
    assert target.numpy().tolist() == [7]


@pytest.mark.parametrize(
    ("shape", "named", "error", "message"),
    [
        ((2,), {}, ValueError, r"input 0 must have shape \(2, n\)"),
        ((2, 1), {"m": -2}, ValueError, "negative dimension"),
        ((2, 1), {"m": 2.5}, TypeError, "symbol 'm' must be an int"),
        ((2, 1), {"m": 2**70}, OverflowError, "symbol 'm'"),
        ((2, 1), {"s": 300}, OverflowError, "scalar 's'"),
        ((2, 1), {"s": "3"}, TypeError, "scalar 's'"),
        ((2, 1), {"queue": "cpu_llvm"}, TypeError, "must be a hal.Queue"),
    ],
)
def test_a_mistake_in_a_run(shape, named, error, message):
    g = hal.Graph()
    g.output(g.input((2, g.symbol("n")), "float64"))
    g.output(g.add(g.iota((g.symbol("m"),), dtype="int8"), g.scalar("s", "int8")))
    with pytest.raises(error, match=message):
        hal.compile(g).run(upload(np.ones(shape)), **{"m": 1, "s": 1, **named})


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda g, x: g.add(x, np.ones(3)), TypeError, "Graph.constant"),
        (lambda g, x: g.add(x, "3"), TypeError, "not str"),
        (lambda g, x: g.reduce("add", np.ones(3)), TypeError, "x of reduce must be a node"),
        (lambda g, x: g.take(x, indices=[0]), TypeError, "indices of take must be a node"),
        (lambda g, x: g.gt(x, 0), AttributeError, "swap the operands of 'lt'"),
        (lambda g, x: g.symbol("n") // 0, ZeroDivisionError, "divided by zero"),
        (lambda g, x: hal.device().queue.wait(None), TypeError, "hal.Event"),
        (lambda g, x: g.cond(True, list, list), TypeError, "0-d bool"),
        (lambda g, x: g.cond(g.lt(x, 0), lambda: x, lambda: x), TypeError, "sequence of nodes"),
        (lambda g, x: g.cond(g.lt(x, 0), list, lambda: [x]), ValueError, "second branch"),
        (lambda g, x: g.loop(x, list, []), TypeError, "count of a loop"),
        (lambda g, x: hal.compile(abs), TypeError, "takes a function"),
    ],
)
def test_a_mistake_in_building(mistake, error, message):
    g = hal.Graph()
    with pytest.raises(error, match=message):
        mistake(g, g.input((), "float64"))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda g, x, n: g.size_value(7 // n), ZeroDivisionError, "divided by n, .* not 0"),
        (lambda g, x, n: g.iota(7 % n), ZeroDivisionError, "divided by n, .* not 0"),
        (lambda g, x, n: g.size_value(7 // (n - 1)), ValueError, "must be positive"),
        (lambda g, x, n: g.arg_reduce("max", x, 0), ValueError, "argmax of an axis of 0"),
        (lambda g, x, n: g.take(x, g.constant([0]), mode="clip"), IndexError, "empty"),
        (lambda g, x, n: g.take(x, g.constant([0])), IndexError, "empty"),
        (lambda g, x, n: g.windows(x, [1], [1], [1]), ValueError, "larger than its padded input"),
        (lambda g, x, n: g.pad(x, [(2, 2)], spacing=[3]), ValueError, "empty"),
        (
            lambda g, x, n: g.loop(99, lambda i, _: [g.arg_reduce("min", x, 0)], [g.size_value(0)])[0],
            ValueError,
            "argmin of an axis of 0",
        ),
    ],
)
def test_a_symbol_that_is_zero_where_it_may_not_be(build, error, message):
    g = hal.Graph()
    n = g.symbol("n")
    g.output(build(g, g.input(n, "float64"), n))
    executable = hal.compile(g)
    executable.run(upload([1.0, 2.0]))[0].numpy()
    with pytest.raises(error, match=message):
        executable.run(upload([]))


def test_an_empty_axis_may_be_filled_or_indexed_by_nothing():
    g = hal.Graph()
    x, at = g.input(g.symbol("n"), "float64"), g.input(g.symbol("m"), "int64")
    g.output(g.take(x, at, mode="clip"))
    g.output(g.take(x, g.constant([0]), mode="fill", fill=7))
    results = hal.compile(g).run(upload([]), upload(np.zeros(0, "int64")))
    assert [result.numpy().tolist() for result in results] == [[], [7]]


def test_sizes_may_be_numpy_integers():
    g, one = hal.Graph(), np.int64(1)
    x = g.input(2, "int64", strides=np.array([2]), offset=one)
    g.output(g.pad(g.slice(x, [one], [one], np.array([1])), np.array([[1, 2]])))
    (result,) = hal.compile(g).run(upload([1, 2, 3, 4]))
    assert np.asarray(result).tolist() == [0, 4, 0, 0]


def test_syncing_a_buffer_raises_its_bad_index():
    g = hal.Graph()
    g.output(g.take(g.constant([1, 2]), g.input((1,), "int64")))
    with pytest.raises(IndexError):
        hal.sync(hal.compile(g).run(upload([2])))


def test_python_cannot_branch_on_a_node():
    g = hal.Graph()
    with pytest.raises(hal.TraceError, match=r"<lt bool\[\]> has no value .* Graph.cond"):
        bool(g.lt(g.input((), "float32"), 0))
