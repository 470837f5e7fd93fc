"""Whether a model gives the same figures as an ONNX file. Needs BANDPROBE_TEST_DATA, the Hub and onnxscript.

python benchmarks/onnx_models.py [cifar_resnet20_adv] [timm/resnet18.a1_in1k] [google/vit-base-patch16-224]
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch

import bandprobe as bp

DATA = Path(os.environ["BANDPROBE_TEST_DATA"])
# By model: images, budget and attack. The budgets are small enough that some images hold.
CASES = {
    "cifar_resnet20_adv": (64, 8 / 255, "auto"),
    "timm/resnet18.a1_in1k": (24, 0.1 / 255, "pgd(steps=10)"),
    "google/vit-base-patch16-224": (8, 0.2 / 255, "pgd(steps=4)"),
}


def original(name: str, count: int) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    if "/" not in name:
        sys.path.insert(0, str(DATA))
        import published_defenses

        model, data = published_defenses.load(name), DATA / "cifar10_test.npz"
    else:
        model, data = bp.load_model(name), next((DATA / "nips2017").glob("*.csv"))
    batch = bp.load_data(data, model, limit=count).peek(count)
    return model.eval(), batch.images, batch.labels


for name in sys.argv[1:] or CASES:
    count, eps, attack = CASES[name]
    model, x, y = original(name, count)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "m.onnx"
        torch.onnx.export(model, (x[:2],), path, dynamic_shapes=({0: "batch"},), dynamo=True, verbose=False)
        for form, each in (("PyTorch", model), ("ONNX", bp.load_model(path))):
            start = time.perf_counter()
            result = bp.evaluate(each, (x, y), bp.Threat(eps), attack=attack)
            right, robust = (round(share * count) for share in (result.clean_accuracy, result.robust_accuracy))
            seconds = time.perf_counter() - start
            print(f"{name}, {form}: {right} right and {robust} robust of {count}, {seconds:.0f} s", *result.warnings)
