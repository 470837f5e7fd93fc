"""The replayed pass against autograd, on the same function written so that autograd can follow it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Wrapped, generator, linear_distances, linear_problem, patterns, trained_net
from torch import nn

import bandprobe as bp
from bandprobe.core.rows import straight_through
from bandprobe.models.classifier import as_logits
from bandprobe.views import replay
from bandprobe.views.inner_logits import by_image, logit_sets
from bandprobe.views.oracles import following
from bandprobe.views.replay import Replay, Style
from bandprobe.views.tape import Tape

X = patterns(4)[0]


def gradient(function, style=None):
    x = X.clone().requires_grad_()
    if style is None:
        result = function(x)
    else:
        tape = Tape(X, style.shortcut)
        real, output = tape.run(function)
        (result,) = Replay(tape, style)(x, [output])
        torch.testing.assert_close(result, real, atol=1e-5, rtol=1e-5)
    return torch.autograd.grad((result * torch.randn(result.shape, generator=generator())).sum(), x)[0]


def written_in_place(x):
    buffer = torch.zeros(4, 3, 12, 12)
    buffer[:, :, 2:] = x[:, :, :-2].sin()
    view = buffer[1:].transpose(2, 3)
    view.mul_(2).add_(x[:3])
    buffer[0, 1].zero_()
    scratch = torch.ones(12)
    first = buffer * scratch
    scratch.fill_(3)  # a constant that changes after it was read
    return torch.add(first, buffer * scratch, out=torch.empty(0)) if not x.requires_grad else first + buffer * 3


def plain_version(x):
    buffer = F.pad(x[:, :, :-2].sin(), (0, 0, 2, 0))
    buffer = torch.cat([buffer[:1] * torch.tensor([1, 0, 1]).view(3, 1, 1), 2 * buffer[1:] + x[:3].transpose(2, 3)])
    return 4 * buffer


def descent(x, graph=False):
    for _ in range(2):
        with torch.enable_grad():
            point = x if graph else x.detach().requires_grad_()
            x = point - 0.1 * torch.autograd.grad(point.diff().pow(4).sum(), point, create_graph=graph)[0]
    return x


def attention():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(12, 2, 16, batch_first=True).eval()
    return lambda x: layer(x.flatten(1, 2))


@pytest.mark.parametrize(
    ("hidden", "plain"),
    [
        (written_in_place, plain_version),
        (descent, lambda x: descent(x, graph=True)),
        (lambda x: x.data.exp().detach(), torch.exp),
        (lambda x: (x * 7).round() / 7, lambda x: straight_through((x * 7).round() / 7, x)),
        (lambda x: torch.fft.ifft2(torch.fft.fft2(x.detach()) * 0.5).real, lambda x: x * 0.5),
        (torch.jit.trace(lambda x: x.detach().tanh() * 2, X), lambda x: x.tanh() * 2),
        (attention(), attention()),
    ],
)
def test_the_replay_has_the_true_gradient(hidden, plain):
    torch.testing.assert_close(gradient(hidden, Style()), gradient(plain), atol=1e-5, rtol=1e-4)


def test_a_replay_in_pieces_gives_the_same_gradient_and_keeps_less(monkeypatch):
    def deep(x):
        for _ in range(200):
            x = x + 0.01 * x.sin()
        return x

    def kept_and_gradient():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            return gradient(deep, Style()), sum(sizes)

    whole, kept_whole = kept_and_gradient()
    monkeypatch.setattr(replay, "GRAPH_BYTES", 0)
    pieces, kept_in_pieces = kept_and_gradient()
    assert torch.equal(whole, pieces) and kept_in_pieces < kept_whole / 4


def test_a_random_draw_is_the_recorded_one():
    tape = Tape(X, False)
    real, output = tape.run(lambda x: F.dropout(torch.normal(x, 0.1), 0.5))
    x = X.clone().requires_grad_()
    (again,) = Replay(tape, Style())(x, [output])
    assert torch.equal(again, real) and torch.equal(torch.autograd.grad(again.sum(), x)[0], 2.0 * (real != 0))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: (x > 0.5).float(),
        lambda x: torch.where(x < 0.5, 0.0, 1.0),
        lambda x: torch.zeros_like(x).masked_fill(~(x <= 0.5) & (x > 0.1), 1.0),
        lambda x: (x[..., None] >= torch.linspace(0, 1, 8)).sum(-1) / 8,
        lambda x: F.one_hot((x * 7.99).long(), 8).cumsum(-1).float().mean(-1).neg(),
        lambda x: torch.linspace(0, 1, 9)[(x[..., None] - torch.linspace(0, 1, 9)).abs().argmin(-1)],
        lambda x: torch.tanh(1e4 * (x - 0.501)),
        lambda x: (1e4 * (x - 0.501)).clamp(-1, 1),
        lambda x: (x - 0.501).sign(),
    ],
)
def test_a_soft_step_keeps_its_value_and_rises_where_the_hard_one_does(step):
    tape, x = Tape(X, False), X.clone().requires_grad_()
    real, output = tape.run(step)
    (result,) = Replay(tape, Style(0.5))(x, [output])
    (slope,) = torch.autograd.grad(result.sum(), x)
    assert torch.allclose(result, real) and (slope > 0).float().mean() > 0.9


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("static", [False, True])
def test_int8_layers_lend_the_gradient_of_their_float_original(static):
    quantization, net = torch.ao.quantization, trained_net()
    if static:
        small = nn.Sequential(quantization.QuantStub(), *trained_net(), quantization.DeQuantStub()).eval()
        small.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        small = quantization.prepare(quantization.fuse_modules(small, [["1", "2", "3"]]))
        small(X)
        small = quantization.convert(small)
    else:
        small = quantization.quantize_dynamic(net, {nn.Linear})
    assert F.cosine_similarity(gradient(small, Style()).flatten(), gradient(net).flatten(), 0) > 0.9


@pytest.mark.parametrize("copies", [lambda x: x.repeat(3, 1, 1, 1), lambda x: x.repeat_interleave(3, 0)])
def test_votes_are_traced_to_their_images_in_either_order(copies, net):
    tape = Tape(X, False)
    tape.run(lambda x: net(copies(x) + 0.01 * torch.randn(12, 3, 12, 12)).argmax(1).float())
    (votes,) = Replay(tape, Style())(X, logit_sets(tape, 4)[0])
    torch.testing.assert_close(by_image(votes, 4).mean(0), net(X), atol=0.5, rtol=0)


def test_any_view_gives_the_judges_answer_and_keeps_its_gradient():
    logits, real = torch.randn(2, 200, 5, generator=generator())
    result = following(logits.requires_grad_(), real)
    assert torch.equal(result.argmax(1), real.argmax(1))
    assert torch.equal(torch.autograd.grad((result * real).sum(), logits)[0], real)
    assert torch.equal(following(logits, logits.detach()), logits)


def test_an_ordinary_network_has_one_view_and_evidence_with_no_doubt(net):
    result = bp.evaluate(net, patterns(64), bp.Threat(8 / 255))
    rows = {each.name: each for each in result.record.evidence}
    assert not result.findings and not any("steps on" in each.name for each in result.record.stages)
    assert rows["Broken through the model's own gradient"].images == 64 - result.robust.sum()
    whole = rows["Broken by the whole attack"].images
    assert all(rows[name].images <= whole for name in rows if name.startswith("Broken by"))
    assert all(rows[name].images == rows[name].of for name in rows if "predicts" in name or "larger" in name)


def test_noise_that_shows_only_near_the_boundary_is_found(net):
    def unsure(logits):
        top = logits.topk(2).values
        return logits + torch.randn_like(logits) * (top[:, :1] - top[:, 1:] < 0.3)

    x, y = patterns(32)
    model = Wrapped(net, after=unsure).eval()
    result = bp.evaluate(model, (x, y), bp.Threat(12 / 255), attack="deepfool")
    again = torch.stack([model(result.adversarial).argmax(1) == y for _ in range(64)]).float()
    assert "random" in [each.code for each in result.findings]
    assert result.robust_accuracy == pytest.approx(again.mean().item(), abs=0.06)
    assert result.record.every_draw.accuracy < result.robust_accuracy


def test_state_and_the_batch_are_not_taken_for_randomness(net, data):
    last = [0.0]

    def leaky(x):
        last[0] = 0.5 * (last[0] if getattr(last[0], "shape", ()) == (len(x), 4) else 0) + net(x).detach()
        return net(x) + last[0]

    with pytest.raises(bp.InputError, match="keeps state"):
        bp.evaluate(leaky, data, bp.Threat(0.01))
    result = bp.evaluate(lambda x: net(x - x.mean(0) + 0.5), data, bp.Threat(0.01), checks=False)
    assert result.inconclusive and "depends_on_batch" in [each.code for each in result.findings]
    assert "random" not in [each.code for each in result.findings]


def test_a_verdict_in_a_band_is_strict_and_clipping_is_never_weaker(net):
    x, band = patterns(32), "high(8)"
    default, clipped = (bp.evaluate(net, x, bp.Threat(0.25, band=band, strict=each)) for each in (None, False))
    assert default.leak.max() < 1e-3 and "strict band" in default.verdict
    assert (clipped.robust <= default.robust).all() and 0 < default.robust_accuracy < 1
    assert bp.evaluate(net, x, bp.Threat(0.25, band=band), attack="bim").leak.max() > 1e-3


def test_saved_images_keep_the_wins_that_their_grid_allows(net, tmp_path):
    on_grid, between = (
        bp.evaluate(net, patterns(64), bp.Threat(levels / 255), out=tmp_path / str(levels), save_images=True)
        for levels in (8, 8.9)
    )
    assert between.robust_accuracy <= between.summary["saved_accuracy"] <= on_grid.summary["saved_accuracy"]
    assert on_grid.summary["saved_accuracy"] == on_grid.robust_accuracy


@pytest.mark.parametrize("form", ["vote", "lift", "replace"])
@pytest.mark.parametrize("same", [False, True])
def test_scores_from_out_of_sight_give_the_true_figure_or_an_inconclusive_one(form, same):
    linear, x, y = linear_problem(60, classes=4)
    other = linear_problem(60, classes=4, seed=5)[0]
    other[1].weight.data = linear[1].weight.data + (0 if same else 0.6) * other[1].weight.data

    def model(images):
        deciding = torch.from_numpy(images.detach().flatten(1).numpy() @ linear[1].weight.detach().numpy().T)
        z, answer = other(images), F.one_hot(torch.tensor(deciding.tolist()).argmax(1), 4)
        if form == "replace":
            return z + (deciding - z).detach()
        if form == "vote":
            return answer + 0.5 * z.softmax(1)
        return z + answer * (z.amax(1, keepdim=True) - (z * answer).sum(1, keepdim=True) + 0.01)

    distances = linear_distances(linear, x, y, "linf")
    eps = float(distances.quantile(0.5))
    result = bp.evaluate(model, (x, y), bp.Threat(eps))
    exact = torch.equal(result.robust.bool(), distances > eps)
    assert (exact and not result.inconclusive) if same else (exact or result.inconclusive)


def test_a_target_is_reached_through_scores_of_minus_infinity():
    linear, x, y = linear_problem(40, classes=5)
    masked = Wrapped(linear, after=lambda z: z.masked_fill(z < z.amax(1, keepdim=True), -torch.inf))
    bare, result = (bp.evaluate(each, (x, y), bp.Threat(0.05), targets=(y + 2) % 5) for each in (linear, masked))
    assert 0.2 < bare.success_rate < 1 and result.success_rate == pytest.approx(bare.success_rate, abs=0.03)


def test_probabilities_that_turn_negative_keep_their_order():
    scores = torch.tensor([[0.7, 0.3, 0.0], [-0.01, 0.9, 0.11], [-3.0, -1.0, -2.0]])
    assert torch.equal(as_logits(scores, probabilities=True).argsort(1), scores.argsort(1))
