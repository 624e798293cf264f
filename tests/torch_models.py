"""Whole models through torch.compile, against eager PyTorch, with no fallback.

python -m tests.torch_models [--published] [--freeze] [--lazy] [name ...]

The models are small ones of each architecture, or with --published those of the Hugging Face hub.
"""

import argparse
import copy
import importlib

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification

import hal
from tests.torch_support import PLACE, compiled, generate

_WIDTHS = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
_SHARP = {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 1}  # so that no two tokens nearly tie
MODELS = {
    "bert": (AutoModel, "sentence-transformers/all-MiniLM-L6-v2", {**_WIDTHS, "num_hidden_layers": 1}),
    "resnet": (
        AutoModelForImageClassification,
        "microsoft/resnet-50",
        {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]},
    ),
    "gpt2": (
        AutoModelForCausalLM,
        "distilbert/distilgpt2",
        {**_SHARP, "vocab_size": 200, "n_embd": 64, "n_head": 4, "n_layer": 2},
    ),
    "llama": (
        AutoModelForCausalLM,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {**_WIDTHS, **_SHARP, "num_key_value_heads": 2, "num_hidden_layers": 2},
    ),
}


def check(name, published=False, freeze=False, lazy=False):
    kind, repository, small = MODELS[name]
    torch.manual_seed(0)
    torch._dynamo.reset()
    if published:
        model = kind.from_pretrained(repository, dtype=torch.float32)
    else:
        model = kind.from_config(transformers.AutoConfig.for_model(name, **small))
    theirs, ours = ("cpu", "hal") if lazy else (PLACE, PLACE)
    model = model.eval().to(theirs)
    tested, fallbacks = copy.deepcopy(model).to(ours), hal.metrics().fallbacks
    if not lazy:
        tested.forward = compiled(tested.forward, fullgraph=False, freeze=freeze)
    if kind is AutoModelForCausalLM:
        ids = torch.randint(2, 200, (1, 5))
        tokens, compiles = generate(tested, ids.to(ours), 64)
        assert tokens.tolist() == generate(model, ids.to(theirs), 64)[0].tolist()
        assert lazy or compiles[2] == compiles[-1], compiles
    else:
        for inputs in _inputs(name, 224 if published else 32):
            with torch.no_grad():
                found = tested(*(x.to(ours) for x in inputs))[0]
                expected = model(*(x.to(theirs) for x in inputs))[0]
            torch.testing.assert_close(found.to(theirs), expected, rtol=1e-4, atol=1e-4)
    assert hal.metrics().fallbacks == fallbacks


def _inputs(name, pixels):
    if name == "resnet":
        return [[torch.randn(2, 3, pixels, pixels)]]
    shapes = (2, 16), (3, 21), (4, 9)
    return [[torch.randint(200, shape), torch.ones(shape, dtype=torch.int64).tril(5)] for shape in shapes]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    for flag in ("--published", "--freeze", "--lazy"):
        parser.add_argument(flag, action="store_true")
    options = vars(parser.parse_args())
    if options["lazy"]:
        importlib.import_module("hal.torch")
    for name in options.pop("names"):
        before = hal.metrics().compiles
        check(name, **options)
        print(
            f"{name} matches on {hal.device()}, with {hal.metrics().compiles - before} compiles", flush=True
        )


if __name__ == "__main__":
    main()
