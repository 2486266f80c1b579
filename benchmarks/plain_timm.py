"""What a user would write instead of afield: a plain timm fine-tuning, for field.py.

Every weight is tuned under a fresh head with AdamW, a cosine schedule and timm's training
transform. The last weights are scored. The rates are the usual ones, and were not searched.
"""

import math
import time
from itertools import chain, repeat

import timm
import torch
from sklearn.metrics import balanced_accuracy_score
from torch.utils.data import ConcatDataset, DataLoader
from torchvision.datasets import ImageFolder

from afield.config.options import parse_assignments

BATCH_SIZE, WARMUP, HEAD_RATE = 16, 0.1, 1e-3
CNN_RATE, TRANSFORMER_RATE = 3e-4, 1e-5


def fine_tune(folder, holdout, seconds, seed, words):
    """Balanced accuracy on each held-out domain, after `seconds` of CPU time, scoring included."""
    began, settings = time.process_time(), parse_assignments(words)
    torch.manual_seed(seed)
    size, name = int(settings.get("image_size", 224)), settings["plain"]
    is_transformer = "vit" in name
    sources = [domain for domain in sorted(folder.glob("*/")) if domain.name not in holdout]
    classes = len(ImageFolder(sources[0]).classes)
    sized = {"img_size": size} if is_transformer else {}
    model = timm.create_model(name, pretrained=True, num_classes=classes, **sized)
    config = timm.data.resolve_data_config({"input_size": (3, size, size)}, model=model)
    augment = timm.data.create_transform(**config, is_training=True, scale=(0.7, 1))
    plain = timm.data.create_transform(**config | {"crop_pct": 1.0, "crop_mode": "squash"})
    training = ConcatDataset([ImageFolder(domain, augment) for domain in sources])
    tests = {domain: ImageFolder(folder / domain, plain) for domain in holdout}

    def predict(images):
        with torch.no_grad():
            return model.eval()(images).argmax(dim=1)

    for _ in range(2):  # The first pass is slow, and would set too much time aside.
        before = time.process_time()
        predict(torch.zeros(BATCH_SIZE, 3, size, size))
    scoring = (time.process_time() - before) * sum(map(len, tests.values())) / BATCH_SIZE

    head = list(model.get_classifier().parameters())
    body = [p for p in model.parameters() if all(p is not each for each in head)]
    rates = TRANSFORMER_RATE if is_transformer else CNN_RATE, HEAD_RATE
    optimizer = torch.optim.AdamW([{"params": body}, {"params": head}])
    batches = DataLoader(training, BATCH_SIZE, shuffle=True, drop_last=True)
    model.train()
    for steps, (images, labels) in enumerate(chain.from_iterable(repeat(batches))):  # noqa: B007
        if (done := (time.process_time() - began) / max(seconds - scoring, 1e-9)) >= 1:
            break
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * min(done / WARMUP, (1 + math.cos(math.pi * done)) / 2)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    balanced = {}
    for domain, test in tests.items():
        answers = torch.cat([predict(images) for images, _ in DataLoader(test, BATCH_SIZE)])
        balanced[domain] = balanced_accuracy_score(test.targets, answers)
    return {"balanced": balanced, "steps": steps, "image_size": size}
