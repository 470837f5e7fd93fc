import itertools

import pytest
import scipy.stats
import torch
from helpers import generator

import bandprobe as bp
from bandprobe.defenses.pixel_choice import PosteriorMean
from bandprobe.defenses.wavefront import purify
from bandprobe.networks.pixelcnn import Mixture, PixelCNN
from bandprobe.results.detection import roc_curve


def density(channels):
    with torch.random.fork_rng():
        torch.manual_seed(channels)
        network = PixelCNN(channels, 8, 2, 3).double().requires_grad_(False)
    network.head.weight *= 5
    return network


def levels(*shape):
    return torch.randint(-20, 276, shape, generator=generator()).clamp(0, 255)


def conditional(network, image, channel, i, j):
    """The log-probability of each of the 256 values of one sub-pixel, by brute force."""
    candidates = image.repeat(256, 1, 1, 1)
    candidates[:, channel, i, j] = torch.arange(256)
    return network(candidates.double() / 255)[:, channel, i, j]


@pytest.mark.parametrize("shape", [(1, 5, 5), (3, 4, 4), (3, 3, 7), (1, 6, 2), (2, 3, 1), (1, 1, 4)])
@pytest.mark.parametrize("reach", [16, 255])
def test_wavefronts_equal_raster_order(shape, reach):
    network, images = density(shape[0]), levels(2, *shape)
    wanted = images.clone()
    for image, i, j, channel in itertools.product(wanted, range(shape[1]), range(shape[2]), range(shape[0])):
        allowed = (torch.arange(256) - image[channel, i, j]).abs() <= reach
        image[channel, i, j] = conditional(network, image, channel, i, j).where(allowed, -torch.inf).argmax()
    assert torch.equal(purify(network, images, reach), wanted)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_posterior_mean_is_that_of_the_gaussian_mixture(channels):
    weights, means, scales, couplings = (
        torch.rand(1, size, 4, 5, generator=generator(size + seed), dtype=torch.float64)
        for seed, size in enumerate([1, channels, channels, channels * (channels - 1) // 2])
    )
    mixture, seen = Mixture(weights[:, 0].log_softmax(1), means - 0.5, 3 + 9 * scales, couplings), levels(channels, 5)
    chosen, noise = PosteriorMean(90)(mixture, seen), (45 / 127.5) ** 2 * torch.eye(channels)
    for pixel, value in enumerate(seen.T.double() / 127.5 - 1):
        total, mass = 0, 0
        for part in range(4):
            lower = torch.zeros(channels, channels).double()
            lower[tuple(torch.tril_indices(channels, channels, -1))] = couplings[0, :, part, pixel]
            spreads = (torch.pi / 3**0.5 / mixture.inverse_scales[0, :, part, pixel]).diag()
            mean, root = mixture.means[0, :, part, pixel], torch.linalg.solve(torch.eye(channels) - lower, spreads)
            prior = root @ root.T
            weight = scipy.stats.multivariate_normal(mean, prior + noise).pdf(value)
            weight *= mixture.log_weights[0, part, pixel].exp()
            total, mass = (
                total + weight * (mean + prior @ torch.linalg.solve(prior + noise, value - mean)),
                mass + weight,
            )
        wanted = ((total / mass + 1) * 127.5).round().clamp(seen[:, pixel] - 90, seen[:, pixel] + 90).clamp(0, 255)
        assert chosen[:, pixel].tolist() == wanted.tolist()


def test_the_mean_decoder_never_looks_ahead():
    network, images = density(3), levels(1, 3, 5, 5)
    changed = images.clone()
    changed[:, :, 2, 2] = 255 - changed[:, :, 2, 2]
    moved = (purify(network, images, 48, False) != purify(network, changed, 48, False)).any(1).flatten()
    assert not moved[:12].any() and moved[12] and moved[13:].any()


@pytest.mark.parametrize("channels", [1, 3])
def test_probabilities_sum_to_one(channels):
    network, image = density(channels), levels(channels, 4, 4)
    for channel, (i, j) in itertools.product(range(channels), [(0, 0), (2, 3), (3, 1)]):
        assert conditional(network, image, channel, i, j).exp().sum() == pytest.approx(1, abs=1e-9)


def test_the_model_is_causal():
    x = levels(1, 3, 4, 5).double().clamp(1, 254) / 255
    jacobian = torch.autograd.functional.jacobian(density(3), x)[0, :, :, :, 0]
    in_raster_order = jacobian.permute(1, 2, 0, 4, 5, 3).reshape(60, 60)
    assert in_raster_order.triu(1).abs().max() < 1e-9 * in_raster_order.abs().max()
    assert (in_raster_order.diagonal(-1) != 0).float().mean() > 0.8


def test_other_images_name_the_train_command():
    for spec in ("pixeldefend", "denoiser"):
        for shape in [(1, 3, 64, 64), (1, 1, 32, 32)]:
            with pytest.raises(bp.InputError, match="bandprobe train"):
                bp.build(spec)(torch.rand(shape))


@pytest.fixture(scope="module")
def cifar(reference):
    x, y = reference.images("cifar10_test", 300)
    return x, y, bp.craft("builtin:cifar10-standard", (x[:64], y[:64]), bp.Threat(8 / 255), attack="fgsm")


def test_p_values_are_uniform_on_clean_images_and_small_under_attack(cifar):
    defense = bp.build("pixeldefend")
    clean, attacked = defense.p_value(cifar[0]), defense.p_value(cifar[2])
    assert scipy.stats.kstest(clean, "uniform").pvalue > 0.01
    false_rates, true_rates = roc_curve(-clean.numpy(), -attacked.numpy())
    assert scipy.integrate.trapezoid(true_rates, false_rates) > 0.9


@pytest.mark.parametrize("method", ["greedy", "mean", "lbfgs"])
def test_purifying_lowers_bits_per_dimension_within_its_budget(cifar, method):
    defense, attacked = bp.build(f"pixeldefend(method={method})"), cifar[2][:3]
    purified = defense(attacked)
    assert (defense.bits_per_dim(purified) < defense.bits_per_dim(attacked) - 0.5).all()
    assert (purified - attacked).abs().max() <= 16.01 / 255


def test_the_adaptive_variant_spares_likely_images(cifar):
    defense, clean, attacked = bp.build("pixeldefend(adaptive=true)"), cifar[0][:100], cifar[2][:16]
    assert 0.8 < (defense(clean) == clean).flatten(1).all(1).float().mean() < 0.98
    assert (defense(attacked) != attacked).flatten(1).any(1).all()
