"""The lazy device. `test_torch_compile.py` runs these in a process of their own."""

import copy
import importlib
import io
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import hal
from hal.lazy import storage
from tests.torch_support import Transformer, compiled, learners, train

torch.ones(1, requires_grad=True).backward()  # autograd counts the devices now, before there is hal
importlib.import_module("hal.torch")

pytestmark = pytest.mark.filterwarnings("error::hal.torch.FallbackWarning")


def same(found, expected, **options):
    assert found.device == torch.device("hal", 0)
    assert_close(found.cpu(), expected, **options)


def test_operations_wait_and_fuse():
    x = torch.randn(8, 8)
    on_device, before = x.to("hal"), hal.metrics().launches
    y = (on_device.t().sin() * 2 + 1).relu()
    assert hal.metrics().launches == before
    same(y, (x.t().sin() * 2 + 1).relu(), check_stride=True)
    assert hal.metrics().launches == before + 1
    assert repr(torch.arange(2, device="hal")) == "tensor([0, 1], device='hal:0')"


@pytest.mark.parametrize("name", ["transformer", "cnn"])
def test_training_follows_eager_and_stops_compiling(name):
    learner = learners()[name]
    (losses, compiles), (expected, _) = train(learner, "hal"), train(learner, "cpu")
    assert_close(losses, expected, rtol=2e-3, atol=2e-3)
    assert compiles[2] == compiles[-1]


def random_view(x, rng):
    for _ in range(rng.randrange(4)):
        axis = rng.randrange(x.ndim)
        x = rng.choice(
            [
                x.transpose(axis, 0),
                x.unsqueeze(axis),
                x.narrow(axis, x.shape[axis] // 3, (x.shape[axis] + 1) // 2),
                x[::2],
                x.diagonal() if x.ndim > 1 else x,
                x.view(-1) if x.is_contiguous() else x,
            ]
        )
    return x


def test_writes_through_random_views():
    found = []
    for device in ("cpu", "hal"):
        rng, base, earlier = random.Random(5), torch.arange(120.0).view(4, 5, 6).to(device), []
        for step in range(24):
            view = random_view(base, rng)
            earlier.append(random_view(base, rng) + 1)
            rng.choice([torch.Tensor.add_, torch.Tensor.fill_, lambda x, _: x.copy_(x.flip(0))])(view, step)
            earlier.append(base[1].tolist() if step % 12 == 0 else None)
        found.append([base, *earlier])
    assert_close(*found, check_device=False)


def test_the_record_may_be_cut_at_any_operation(monkeypatch):
    """Both results of an operator come from memory that the cut overwrites."""
    for most in (1, 2, 3):
        monkeypatch.setattr(storage, "_MOST_PENDING", most)
        x = torch.arange(6.0).view(2, 3).to("hal")
        found = [x.add_(1).view(6).max(0) for _ in range(4)] + [
            torch.var_mean(x.add_(1).view(6)) for _ in range(4)
        ]
        assert [[part.item() for part in pair] for pair in found] == [
            *([6 + i, 5] for i in range(4)),
            *([3.5, 7.5 + i] for i in range(4)),
        ]


def test_tied_weights_survive_moving_copying_and_saving():
    model = Transformer()
    moved = copy.deepcopy(model).to("hal")
    clone, file = copy.deepcopy(moved), io.BytesIO()
    assert moved.head.weight is moved.embedding.weight and clone.head.weight is clone.embedding.weight
    torch.save(moved.state_dict(), file)
    moved.head.weight.data.zero_()
    same(clone.head.weight, model.head.weight)
    state = torch.load(io.BytesIO(file.getvalue()))
    assert state["head.weight"].data_ptr() == state["embedding.weight"].data_ptr()
    moved.load_state_dict(state)
    assert_close(moved.cpu().state_dict(), model.state_dict())
    assert_close(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"), model.state_dict())
    same(pickle.loads(pickle.dumps(clone.head.weight[1:3])), model.head.weight[1:3])


def test_an_upload_is_a_snapshot():
    x = torch.ones(3)
    y = x.to("hal") + 1
    x.zero_()
    assert y.tolist() == [2, 2, 2]


def test_masks_and_reinterpreted_bytes():
    x = torch.randn(4, 6)
    y = x.to("hal")
    same(y[y > 0], x[x > 0])
    for dtype in (torch.uint8, torch.int16, torch.int64):
        same(y.view(dtype)[1:] >> 1, x.view(dtype)[1:] >> 1)
    same(torch.view_as_complex(y.view(4, 3, 2)).conj() * 2, torch.view_as_complex(x.view(4, 3, 2)).conj() * 2)
    y[y < 0], x[x < 0] = 7, 7
    same(y, x)


def test_random_numbers_follow_the_seed():
    draws = [
        torch.manual_seed(seed) and torch.empty(5000, device="hal").normal_(3, 2).cpu() for seed in (1, 2, 1)
    ]
    assert torch.equal(draws[0], draws[2]) and not torch.equal(draws[0], draws[1])
    assert abs(draws[0].mean() - 3) < 0.15 and abs(draws[0].std() - 2) < 0.15


def test_autocast_and_compile():
    model, x = nn.Linear(8, 8), torch.randn(3, 8)
    moved, expected = copy.deepcopy(model).to("hal"), model(x)
    same(compiled(moved)(x.to("hal")), expected)
    with torch.autocast("hal", torch.bfloat16):
        same(moved(x.to("hal")), expected.bfloat16(), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    layer, x = kind(4, 4), torch.randn(2, 3, 4)
    moved = copy.deepcopy(layer).to("hal")
    layer(x)[0].sin().sum().backward()
    moved(x.to("hal"))[0].sin().sum().backward()
    same(moved.weight_hh_l0.grad, layer.weight_hh_l0.grad)


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_the_fused_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 16), torch.ones(2, 5, dtype=torch.bool).triu(3)
    same(copy.deepcopy(layer).to("hal")(x.to("hal"), None, padding.to("hal")), layer(x, None, padding))


def test_a_fallback_is_counted_and_named():
    x = torch.rand(5)
    with pytest.warns(hal.torch.FallbackWarning, match="aten.erfinv"):
        same(x.to("hal").erfinv_(), x.erfinv())
    assert hal.metrics().fallbacks == hal.torch.fallbacks.total() == 1


def test_views_follow_a_tensor_that_grows():
    x = torch.zeros(4, device="hal")
    view = x[:2]
    x.resize_(8)
    view.add_(1)
    assert x[:4].tolist() == [1, 1, 0, 0]


def test_mistakes_are_named():
    x = torch.ones(2, 3, device="hal")
    for message, mistake in {
        "same device": lambda: x + torch.ones(2, 3),
        "broadcast": lambda: x[0].add_(x),
        "can't be cast": lambda: x.long().div_(2),
        "single memory location": lambda: x[0].expand(2, 3).add_(1),
        "same dtype": lambda: x @ x.T.double(),
        "only hal:0": lambda: x.to("hal:1"),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            mistake()
    bad = functional.embedding(torch.tensor([2], device="hal"), x)
    with pytest.raises(IndexError):
        bad.cpu()
    assert x.sum() == 6
