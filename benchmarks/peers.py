"""Each peer's form of an attack or a defence, with the same settings as ours.

An attack is a function of (model, eps) that returns a function of (images, labels). A defence maps images to images.
"""

import foolbox.attacks as fa
import numpy as np
import torch
import torchattacks as ta
from art.attacks.evasion import SimBA
from art.defences.preprocessor import FeatureSqueezing, JpegCompression, SpatialSmoothing
from art.estimators.classification import PyTorchClassifier
from foolbox import PyTorchModel

STEPS, QUERIES = 10, 40


def foolbox(attack):
    def build(model, eps):
        wrapped = PyTorchModel(model, bounds=(0, 1), device="cpu")
        budget = {"epsilon": eps} if isinstance(attack, fa.base.FixedEpsilonAttack) else {}
        return lambda x, y: attack.run(wrapped, x, y, **budget)

    return build


def stepped(kind, steps=STEPS, **options):
    return lambda model, eps: kind(model, eps=eps, alpha=eps / steps, steps=steps, **options)


def art_simba(model, eps):
    def attack(x, y):
        scores = torch.nn.Sequential(model, torch.nn.Softmax(1))
        wrapped = PyTorchClassifier(
            scores, torch.nn.NLLLoss(), x.shape[1:], model.info.classes, clip_values=(0, 1), device_type="cpu"
        )
        return SimBA(wrapped, "px", max_iter=QUERIES // 2, epsilon=eps, verbose=False).generate(x.numpy())

    return attack


def art(defense):
    def apply(x):
        return torch.from_numpy(np.asarray(defense(x.numpy())[0], dtype=np.float32))

    return apply


ATTACKS = {
    "fgsm": {"torchattacks": ta.FGSM, "Foolbox": foolbox(fa.FGSM())},
    "bim": {"torchattacks": stepped(ta.BIM), "Foolbox": foolbox(fa.LinfBasicIterativeAttack(steps=STEPS))},
    "pgd(10)": {"torchattacks": stepped(ta.PGD), "Foolbox": foolbox(fa.LinfPGD(steps=STEPS))},
    "mim": {
        "torchattacks": stepped(ta.MIFGSM),
        "Foolbox": foolbox(fa.LinfMomentumIterativeFastGradientMethod(steps=STEPS)),
    },
    "ni": {"torchattacks": stepped(ta.NIFGSM)},
    "di": {"torchattacks": stepped(ta.DIFGSM, decay=1.0)},
    "ti": {"torchattacks": stepped(ta.TIFGSM, decay=1.0, diversity_prob=0.0)},
    "si(2)": {"torchattacks": stepped(ta.SINIFGSM, 2)},
    "vmi(2, samples=4)": {"torchattacks": stepped(ta.VMIFGSM, 2, N=4)},
    "apgd(10)": {"torchattacks": lambda model, eps: ta.APGD(model, eps=eps, steps=STEPS)},
    "square(40)": {"torchattacks": lambda model, eps: ta.Square(model, eps=eps, n_queries=QUERIES)},
    "simba(40)": {"ART": art_simba},
    "deepfool(3, rivals=3)": {"Foolbox": foolbox(fa.LinfDeepFoolAttack(steps=3, candidates=4))},
    "cw(10, 1)": {
        "torchattacks": lambda model, eps: ta.CW(model, steps=STEPS),
        "Foolbox": foolbox(fa.L2CarliniWagnerAttack(1, STEPS, abort_early=False)),
    },
}
# The peers' forms of these return a verdict and stop early, so ours are timed through `evaluate`, not `craft`.
JUDGED = ("apgd", "square", "simba")

DEFENSES = {
    "median(3)": {"ART": art(SpatialSmoothing(3, channels_first=True, clip_values=(0, 1)))},
    "jpeg": {"ART": art(JpegCompression((0, 1), 75, channels_first=True))},
    "bit_depth": {"ART": art(FeatureSqueezing((0, 1), 4))},
}
