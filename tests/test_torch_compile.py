import copy
import gc
import importlib.metadata
import pathlib
import random
import subprocess
import sys
import tomllib
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hal
import hal.dynamo
from hal.aten import DECOMPOSITIONS, LOWERINGS
from hal.aten.table import is_composite
from tests.torch_support import PLACE, compiled, learners, train

ROOT = pathlib.Path(__file__).parents[1]
pytestmark = pytest.mark.filterwarnings("error::hal.dynamo.FallbackWarning")
SHARES = hal.device().info.dlpack is not None and (PLACE == "cuda" or hal.device().info.kind == "cpu")


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)
    hal.dynamo.fallbacks.clear()


def randn(*shape, **options):
    return torch.randn(shape, device=PLACE, **options)


def agrees(function, *args, **options):
    assert_close(compiled(function, **options)(*args), function(*args), rtol=1e-4, atol=1e-5)


def test_the_entry_point_names_the_backend_and_registers_no_device():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    entry = importlib.metadata.EntryPoint("hal", groups["torch_dynamo_backends"]["hal"], "")
    assert entry.load() is hal.dynamo.backend
    assert "hal.torch" not in sys.modules


def test_every_core_operator_is_covered():
    names = (
        name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")
    )
    operators = (getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names)
    core = [op for op in operators if torch.Tag.core in op.tags and not op._schema.is_mutable]
    numbers = ("sym_", "_local_scalar_dense")  # which give no tensor
    rest = [op for op in core if op not in LOWERINGS | DECOMPOSITIONS and not op._opname.startswith(numbers)]
    assert len(core) > 150
    assert [op for op in rest if not is_composite(op)] == []


@pytest.mark.parametrize("name", ["transformer", "cnn"])
def test_training_follows_eager(name):
    learner = learners()[name]
    (losses, compiles), (expected, _) = train(learner, PLACE, compiled), train(learner, PLACE)
    assert_close(losses, expected, rtol=2e-3, atol=2e-3)
    assert losses[-5:].mean() < losses[:5].mean() * 0.8
    assert compiles[0] == compiles[-1]


@pytest.mark.parametrize("name", ["bert", "resnet", "gpt2", "llama"])
def test_models(name):
    from tests import torch_models

    torch_models.check(name, freeze=name == "resnet")


def test_sizes_and_numbers_vary_without_a_compile():
    def function(x, shift, gain):
        rows = x[1:-1].reshape(-1, 2).softmax(0) * gain + shift
        return rows[shift:], torch.arange(shift, shift + x.shape[0], device=x.device) / x.shape[0] ** 0.5

    fast, counts = compiled(function, dynamic=True), set()
    for n in (5, 9, 14):
        args = randn(n, 4), -(n // 2), n / 7
        assert_close(fast(*args), function(*args))
        counts.add(hal.metrics().compiles)
    assert len(counts) == 1


def test_inputs_of_any_layout():
    rng, views = random.Random(0), []
    for _ in range(12):
        x = randn(6, 8, 5)[tuple(slice(rng.randrange(3), None, rng.choice([1, 1, 2])) for _ in range(3))]
        x = x.permute(rng.sample(range(3), 3))
        views.append(rng.choice([x, x[0], x[:, :1].expand(-1, 3, -1), x.unfold(0, 2, 1)]))
    agrees(lambda xs: [x.sin().sum(-1) for x in xs], views)


def test_writes_reach_exactly_the_inputs_elements():
    def function(a, b):
        a[1].mul_(2).add_(b[:, 0])
        b.copy_(b.flip(0))
        return a.t()

    a, b = randn(7, 9), randn(4, 3)
    expected = a.clone(), b.clone()
    result = compiled(function)(a[1:4, 1::2], b[:, :2])
    function(expected[0][1:4, 1::2], expected[1][:, :2])
    assert_close((a, b), expected)
    assert result.data_ptr() == a[1:, 1:].data_ptr()


def test_inputs_may_overlap():
    x = torch.arange(6.0, device=PLACE)
    compiled(lambda a, b: a.add_(b * 1).sum())(x[1:], x[:-1])
    assert x.tolist() == [0, 1, 3, 5, 7, 9]


def test_inputs_may_overlap_only_in_a_later_call():
    fast, x = compiled(lambda a, b: a.copy_(b.t() * 2)), randn(40, 40)
    fast(randn(40, 40), randn(40, 40))
    expected = x.t() * 2
    fast(x, x.view(40, 40))
    assert_close(x, expected)


def test_frozen_weights_follow_a_fused_optimizer():
    model, x = nn.Linear(256, 40).to(PLACE), randn(30, 256)
    fast = torch.no_grad()(compiled(model, freeze=True))
    fast(x)
    model(x).square().sum().backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
    assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


def test_dropout_in_a_checkpoint_is_drawn_once():
    x = torch.ones(99, device=PLACE, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hal.dynamo.FallbackWarning)
        y = compiled(lambda x: checkpoint(lambda x: functional.dropout(x) * x, x, use_reentrant=False))(x)
        y.sum().backward()
    assert_close(x.grad, 2 * y.detach())


def test_a_write_through_a_view_of_attention_is_never_lost():
    def function(q):
        result = functional.scaled_dot_product_attention(q, q, q)
        result.transpose(1, 2).view(2, 5, -1).zero_()
        return result

    with pytest.raises(Exception, match="view"):
        compiled(function)(randn(2, 5, 2, 4).transpose(1, 2))


def test_written_inputs_may_interleave():
    def function(a, b):
        a.copy_(a.flip(0) + b)
        b.copy_(b.flip(0) * 2)

    x = randn(6, 8)
    expected = x.clone()
    with pytest.warns(hal.dynamo.FallbackWarning, match="another input"):
        compiled(function)(x[:, :4], x[:, 4:])
    function(expected[:, :4], expected[:, 4:])
    assert_close(x, expected)


def test_a_hook_may_change_the_strides_of_saved_tensors():
    x, w = randn(5, 4, requires_grad=True), randn(3, 1, requires_grad=True).expand(3, 4)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.contiguous(), lambda saved: saved):
        y = compiled(lambda x, w: (x @ w.t()).sin())(x, w)
    assert_close(*(torch.autograd.grad(z.sum(), (x, w)) for z in (y, (x @ w.t()).sin())))


def test_a_cache_is_updated_where_it_lies():
    def function(cache, at, value):
        return cache.index_copy_(0, at, value).sum(0)

    cache, fast = torch.zeros(40, 3, device=PLACE), compiled(function)
    for i in range(1, 4):
        total = fast(cache[1:], torch.tensor([i], device=PLACE), torch.ones(1, 3, device=PLACE))
    assert total.tolist() == [3, 3, 3] and cache[:6, 0].tolist() == [0, 0, 1, 1, 1, 0]


def test_results_have_eagers_strides():
    def function(x):
        return x + 1, (x * 2)[:, 1], x.exp()[0].expand(2, 3, 4, 5)

    x = randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert_close(compiled(function)(x), function(x), check_stride=True)


def test_large_results_own_their_memory():
    fast, x = compiled(lambda x: x + 1), torch.zeros(1 << 17, device=PLACE)
    fast(x)
    gc.collect()
    before = hal.metrics().bytes_in_use
    ends = [fast(x + i)[-2:] for i in range(3)]
    assert [end.tolist() for end in (*ends, copy.deepcopy(ends[0]))] == [[1, 1], [2, 2], [3, 3], [1, 1]]
    del ends
    assert hal.metrics().bytes_in_use == before


def test_autocast():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)).to(PLACE), randn(8, 16)
    found = []
    for forward in (model, compiled(model)):
        with torch.autocast(PLACE, torch.bfloat16):
            y = forward(x)
        found.append((y, torch.autograd.grad(y.sum(), model[0].weight)))
    assert found[1][0].dtype == torch.bfloat16
    assert_close(*found, rtol=0.02, atol=0.02)


def test_random_numbers_follow_the_seed():
    x = torch.ones(20000, device=PLACE, requires_grad=True)
    fast = compiled(lambda x: (functional.dropout(x, 0.25), torch.randn_like(x), torch.randn_like(x)))
    runs = [(seed is None or torch.manual_seed(seed)) and fast(x) for seed in (3, None, 3)]
    (dropped, a, b), later, again = runs
    assert_close((dropped, a, b), again, rtol=0, atol=0)
    assert not torch.equal(dropped, later[0]) and not torch.equal(a, b)
    assert abs((dropped == 0).float().mean() - 0.25) < 0.02 and abs(a.std() - 1) < 0.03
    assert_close(torch.autograd.grad(dropped.sum(), x)[0], dropped)


def test_attention():
    def function(q, k, v, mask):
        attend = functional.scaled_dot_product_attention
        masked = attend(q, k, v, mask, enable_gqa=True)
        return masked, attend(q[:, :2], k, v, is_causal=True, scale=0.3)

    args = randn(2, 4, 5, 8), randn(2, 2, 7, 8), randn(2, 2, 7, 8), (randn(2, 1, 5, 7) > -1).tril(-1)
    expected = function(*(x.cpu() for x in args))  # a row that sees no key gives zeros
    assert_close(compiled(function)(*args), expected, check_device=False)


def test_a_fallback_is_counted_and_named():
    fast, x, before = (
        compiled(lambda x: (x.exp().t() + 1).lgamma() * x.t()),
        randn(3, 4),
        hal.metrics().fallbacks,
    )
    with pytest.warns(hal.dynamo.FallbackWarning, match="aten.lgamma"):
        fast(x)
    assert_close(fast(x), (x.exp().t() + 1).lgamma() * x.t())
    assert hal.dynamo.fallbacks == {"aten.lgamma.default": 2} and hal.metrics().fallbacks == before + 2


def test_shapes_that_depend_on_data():
    fast = compiled(lambda x: (x > 0).nonzero() * 2)
    for x in (randn(3, 4), -randn(3, 4).abs()):
        assert_close(fast(x), (x > 0).nonzero() * 2)


@pytest.mark.skipif(
    PLACE == "cuda", reason="as in PyTorch, the assertion on the device ends the CUDA context"
)
def test_a_bad_index_raises():
    fast = compiled(functional.embedding)
    for bad in (4, -1):
        with pytest.raises(IndexError, match="out of range"):
            fast(torch.tensor([0, bad]), torch.ones(4, 2))
    assert fast(torch.tensor([0, 3]), torch.ones(4, 2)).sum() == 4


@pytest.mark.skipif(not SHARES, reason="the device can't reach PyTorch's memory")
def test_nothing_is_copied_and_every_write_is_seen():
    model, x, before = nn.Linear(8, 8).to(PLACE), randn(4, 8), hal.metrics().transfers
    fast = compiled(model)
    fast(x)
    model.weight.data[3, 5] = 9
    assert_close(fast(x), model(x))
    assert hal.metrics().transfers == before


@pytest.mark.skipif(PLACE != "cuda", reason="needs CUDA tensors")
@pytest.mark.parametrize("aside", [False, True])
def test_work_is_ordered_with_the_current_stream(aside):
    fast, x = compiled(lambda x: x + 1), torch.zeros(1 << 20, device=PLACE)
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if aside else None):
        for i in range(5):
            torch.cuda._sleep(20_000_000)
            y = fast(x.fill_(i))
            x.fill_(-9)
            assert (y == i + 1).all()


@torch.no_grad()
def test_frozen_weights_are_prepared_once_for_each_model():
    class Model(nn.Linear):
        def forward(self, x):
            return x @ self.weight.softmax(0).t()

    models, x = [Model(64, 64).to(PLACE) for _ in range(2)], randn(32, 64)
    launches = []
    for model in (*models, *models):
        before = hal.metrics().launches
        assert_close(compiled(model, freeze=True)(x), model(x))
        launches.append(hal.metrics().launches - before)
    assert launches[0] == launches[1] > launches[2] == launches[3]
    model.weight.mul_(3)
    assert_close(compiled(model, freeze=True)(x), model(x))
    held = hal.metrics().bytes_in_use
    del model, models
    torch._dynamo.reset()
    gc.collect()
    assert hal.metrics().bytes_in_use < held


@torch.no_grad()
def test_another_device_keeps_the_weights():
    device = next((x for x in hal.devices() if x.plugin_name == "opencl"), None)
    if device is None:
        pytest.skip("no OpenCL device")
    model, x = nn.Linear(16, 8).to(PLACE), randn(16, 4).t()
    fast, transfers = compiled(model, device=device.name), []
    for change in (None, None, lambda: model.bias.add_(1), lambda: model.weight.data[3, 5].neg_()):
        _ = change and change()
        before = hal.metrics().transfers
        assert_close(fast(x), model(x))
        transfers.append(hal.metrics().transfers - before)
    assert transfers == [4, 2, 3, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": True}, "'device' and 'freeze'"),
        ({"freeze": "no"}, "True or False"),
        ({"device": "tpu"}, "no device"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(torch.sin, **options)(randn(2))


def test_the_lazy_device():
    """In a process of its own, because PyTorch takes an added device for the machine's only accelerator."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/torch_device_cases.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
