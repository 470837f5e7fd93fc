"""Every torchvision classifier, and timm and transformers families, with random weights against their own pipelines.

python benchmarks/zoos.py [torchvision] [timm] [transformers]
"""

import sys
import tempfile
from pathlib import Path

import torch
import torchvision

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import zoo_checks

TIMM = """
    resnet18 resnetv2_50x1_bit tf_efficientnet_b0 mobilenetv3_small_050 mobilevit_xxs convnext_atto regnety_002
    densenet121 inception_v3 legacy_xception nf_regnet_b0 repvgg_a0 vit_tiny_patch16_224 deit_tiny_distilled_patch16_224
    levit_128s swin_tiny_patch4_window7_224 efficientformer_l1 pit_ti_distilled_224 repvit_m0_9 poolformer_s12
    eva02_tiny_patch14_224 edgenext_xx_small dla34 xcit_nano_12_p16_224
""".split()  # noqa: SIM905
ZOOS = {
    "torchvision": (zoo_checks.check_torchvision, torchvision.models.list_models(torchvision.models)),
    "timm": (zoo_checks.check_timm, TIMM),
    "transformers": (zoo_checks.check_transformers, list(zoo_checks.TRANSFORMERS)),
}

failed = 0
for zoo in sys.argv[1:] or ZOOS:
    check, names = ZOOS[zoo]
    for name in names:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(name, Path(folder))
                print(zoo, name, "agrees", flush=True)
            except Exception as error:
                failed += 1
                print(zoo, name, f"FAILS: {error!r}"[:300], flush=True)
sys.exit(failed > 0)
