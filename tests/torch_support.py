"""What the tests of the PyTorch front ends share."""

import copy

import torch
from torch import nn
from torch.nn import functional

import hal
import hal.dynamo

# Where the tensors of compiled models live. Any other hal device works on copies of them.
PLACE = "cuda" if hal.device().plugin_name == "cuda" and torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False  # eager PyTorch is the reference


def compiled(function, dynamic=None, fullgraph=True, **options):
    return torch.compile(
        function, backend=hal.dynamo.backend, dynamic=dynamic, fullgraph=fullgraph, options=options
    )


class Transformer(nn.Module):
    """Its output layer is tied to its embedding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True, norm_first=True)
        self.head = nn.Linear(32, 50, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.layer(self.embedding(tokens))).transpose(1, 2)


def learners():
    """By name: a model, its optimiser, and a source of batches."""
    torch.manual_seed(0)
    cnn = nn.Sequential(
        *(
            nn.Conv2d(3, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        ),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)),
    )

    def tokens():
        ids = torch.randint(50, (8, 12))
        return ids, (ids + 1) % 50

    def images():
        labels = torch.randint(4, (8,))
        return torch.randn(8, 3, 12, 12) + labels.view(-1, 1, 1, 1), labels

    return {
        "transformer": (Transformer(), lambda weights: torch.optim.AdamW(weights, 3e-3), tokens),
        "cnn": (cnn, lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9), images),
    }


def train(learner, device, wrap=lambda model: model, steps=50):
    """The losses, and the count of compiles after each step. The learning rate drops every tenth step."""
    model, make_optimizer, batch = learner
    model = copy.deepcopy(model).to(device)
    optimizer, forward = make_optimizer(model.parameters()), wrap(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.7)
    torch.manual_seed(1)
    losses, compiles = [], []
    for _ in range(steps):
        x, y = (part.to(device) for part in batch())
        optimizer.zero_grad()
        loss = functional.cross_entropy(forward(x), y)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        compiles.append(hal.metrics().compiles)
    return torch.tensor(losses), compiles


def generate(model, ids, count):
    """Greedy tokens, and the count of compiles after each."""
    compiles = []
    hook = model.register_forward_hook(lambda *_: compiles.append(hal.metrics().compiles))
    options = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0, "do_sample": False}
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    hook.remove()
    return tokens, compiles
