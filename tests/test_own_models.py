"""Models as people really write them all give the plain model's verdict."""

import types

import pytest
import torch
from helpers import Wrapped, linear_distances, linear_problem, patterns, size_of, snapshot, trained_net
from torch import nn

import bandprobe as bp

THREAT = bp.Threat(0.03)


@pytest.fixture
def wanted(net, data):
    result = bp.evaluate(net, data, THREAT, attack="pgd")
    assert result.clean_accuracy == 1 and 0.2 < result.robust_accuracy < 0.8
    return result.robust


def verdict(model, data, **options):
    return bp.evaluate(model, data, THREAT, attack="pgd", **options).robust


def branching(x):
    return x if x.mean().item() > 0 else -x


FORMS = {
    "object": lambda net: Wrapped(net, after=lambda z: types.SimpleNamespace(logits=z)),
    "dict": lambda net: Wrapped(net, after=lambda z: {"features": z[:, :2], "logits": z}),
    "tuple": lambda net: Wrapped(net, after=lambda z: (z, z.sum())),
    "features first": lambda net: Wrapped(net, after=lambda z: (z.repeat(1, 18).flip(1), z)),
    "sigmoids": lambda net: Wrapped(net, after=torch.sigmoid),
    "loss first": lambda net: Wrapped(net, after=lambda z: (z.sum(), z)),
    "trailing axes": lambda net: Wrapped(net, after=lambda z: z[..., None, None]),
    "squeezed": lambda net: Wrapped(net, after=torch.squeeze),
    "probabilities": lambda net: Wrapped(net, after=lambda z: z.softmax(1)),
    "function": lambda net: lambda x: net(x),
    "bound method": lambda net: net.forward,
    "in place": lambda net: Wrapped(net, lambda x: x.mul_(2).div_(2)),
    "untraceable": lambda net: Wrapped(net, branching),
    "data parallel": nn.DataParallel,
    "compiled": torch.compile,
    "scripted": torch.jit.script,
    "float64": lambda net: net.double(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_forms_of_one_model_left_in_training_mode(form, net, data, wanted):
    model, original = FORMS[form](net.train()), data[0].clone()
    before = snapshot(net)
    assert torch.equal(verdict(model, data), wanted)
    assert snapshot(net) == before and torch.equal(data[0], original)


def test_training_mode_is_noted_and_can_be_kept(net, data):
    switched = bp.evaluate(net.train(), data, THREAT, attack="fgsm")
    assert any("training mode" in warning for warning in switched.warnings)
    before = snapshot(net)
    kept = bp.evaluate(net, data, THREAT, attack="fgsm", keep_mode=True)
    assert kept.summary["settings"]["judge_draws"] > 1 and snapshot(net) == before


def test_the_model_is_handed_back_after_an_error(net, data):
    calls = []

    def failing(x):
        calls.append(torch.rand(1))
        if len(calls) > 12:
            raise KeyboardInterrupt
        return x

    model = Wrapped(net, failing).train()
    net[1].eval()
    net[0].weight.requires_grad_(False)
    net[0].bias.grad = torch.ones(8)
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        verdict(model, data, keep_mode=True)
    assert snapshot(model) == before


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_autograd_turned_off_by_the_caller(context, wanted):
    trained_net()
    with context():
        assert torch.equal(verdict(trained_net(), patterns(24)), wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_the_budget_exact(dtype, net, data, wanted):
    result = bp.evaluate(net.to(dtype), data, THREAT, attack="pgd")
    assert (result.robust != wanted).sum() <= 1
    assert size_of(result.adversarial - data[0], "linf").max() <= 0.03 + 1e-7
    assert torch.equal(net(result.adversarial.to(dtype)).argmax(1) == data[1], result.robust.bool())


def test_a_hook_that_changes_the_output_is_honoured(net, data):
    def flip(module, inputs, output):
        return -output

    net[0].weight.data.neg_(), net[0].bias.data.neg_()
    net[0].register_forward_hook(flip)
    assert torch.equal(verdict(net, data), verdict(trained_net(), data))


@pytest.mark.parametrize("column", [False, True])
@pytest.mark.parametrize("squash", [lambda z: z, lambda z: z / 100, torch.sigmoid, lambda z: (500 * z).sigmoid()])
def test_binary_models(column, squash):
    linear, x, y = linear_problem(30)
    distances = linear_distances(linear, x, y, "linf")
    x, y, distances = (part[y.argsort(descending=True)] for part in (x, y, distances))  # small positive logits first
    model = Wrapped(linear, after=lambda z: squash(z[:, 1:] - z[:, :1] if column else z[:, 1] - z[:, 0]))
    result = bp.evaluate(model, (x, y), bp.Threat(0.02))
    assert result.clean_accuracy == 1 and torch.equal(result.robust.bool(), distances > 0.02)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_background_class_with_either_kind_of_label(shift, net, data, wanted):
    wide = Wrapped(net, after=lambda z: nn.functional.pad(z, (1, 996), value=-99.0))
    assert torch.equal(verdict(wide, (data[0], data[1] + shift)), wanted)


def test_transfer_between_1000_and_1001_classes(net, data):
    plain, wide = (Wrapped(net, after=lambda z, n=n: nn.functional.pad(z, (n, 996), value=-99.0)) for n in (0, 1))
    wanted = verdict(net, data, source=net)
    assert torch.equal(verdict(plain, data, source=wide), wanted)
    assert torch.equal(verdict(wide, (data[0], data[1] + 1), source=plain), wanted)


def test_normalisation_takes_one_line(net, data, wanted):
    expects_normalised = Wrapped(net, lambda x: x * 0.25 + 0.5)
    assert torch.equal(verdict(bp.load_model(expects_normalised, mean=0.5, std=[0.25] * 3), data), wanted)


@pytest.mark.parametrize(
    ("expected", "remedy"), [((0.5, 0.5), "--mean 0.5 --std 0.5"), ((0.0, 1.0), "--mean 0 --std 1")]
)
def test_a_wrong_normalisation_stops_the_run_with_the_right_one(expected, remedy, net):
    def picky(x):
        pixels = x * expected[1] + expected[0]
        return pixels * ((pixels * 255).round() - pixels * 255).abs().amax((1, 2, 3), keepdim=True).lt(0.01)

    model = Wrapped(net, picky)  # blind to all but the right input, which lies on the 8-bit grid
    with pytest.raises(bp.InputError, match=f"another normalisation: {remedy} gives"):
        verdict(bp.load_model(model, mean=0.3, std=0.7), patterns(48))


def test_grey_images_in_a_colour_model_get_the_right_normalisation_too():
    x, y = patterns(48)
    grey = x[:, :1]
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))

    def recall(images):
        """Knows only the grey images in ImageNet's normalisation."""
        gaps = (images[:, None] * std + mean - grey).abs().amax((2, 3, 4))
        return (gaps < 1e-4).float() @ nn.functional.one_hot(y).float()

    with pytest.raises(bp.InputError, match=r"--mean 0\.485,0\.456,0\.406 --std 0\.229,0\.224,0\.225 gives 100%"):
        verdict(bp.load_model(recall, mean=[0.1, 0.2, 0.3], std=0.7), (grey, y))


def test_running_out_of_memory_halves_the_batch(net, data, wanted):
    def cramped(x):
        if len(x) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    result = bp.evaluate(Wrapped(net, cramped), data, THREAT, attack="pgd")
    assert torch.equal(result.robust, wanted) and result.summary["settings"]["batch_size"] <= 3


@pytest.mark.parametrize("size", [1, 5])
def test_no_call_exceeds_the_batch_size(size, net, data):
    sizes = []
    model = Wrapped(net, lambda x: sizes.append(len(x)) or x + 0.01 * torch.randn_like(x))
    bp.evaluate(model, (data[0][:6], data[1][:6]), bp.Threat(0.2), batch_size=size, defense="resize_pad(draws=6)")
    assert max(sizes) == size


def test_nan_scores_are_never_right(net, data):
    y = torch.zeros(6).long()
    x = data[0][data[1] == 0]
    fragile = Wrapped(net, after=lambda z: torch.where(z.argmax(1, keepdim=True) == 0, z, z * torch.nan))
    result = bp.evaluate(fragile, (x, y), bp.Threat(0.3), attack="bim")
    assert result.robust_accuracy == 0 and any("NaN" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda z: z.argmax(1), "class numbers"),
        (lambda z: {"a": z, "b": z}, "Name the class scores"),
        (lambda z: z.view(-1, 2, 2), "one score per class"),
        (lambda z: None, "NoneType"),
        (lambda z: z @ z.new_ones(7, 7), "fails on images of shape"),
    ],
)
def test_outputs_that_are_no_scores(after, message, net, data):
    with pytest.raises(bp.InputError, match=message):
        verdict(Wrapped(net, after=after), data)


@pytest.mark.cuda
def test_cuda_gives_the_cpus_verdict_and_leaves_the_model_where_it_is(net, data):
    on_gpu = bp.evaluate(net, data, THREAT, defense="jpeg")
    assert on_gpu.summary["settings"]["device"].startswith("cuda") and next(net.parameters()).is_cpu
    assert (on_gpu.robust != bp.evaluate(net, data, THREAT, defense="jpeg", device="cpu").robust).sum() <= 1
