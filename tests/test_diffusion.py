import pytest
import torch
from helpers import Wrapped, patterns, tiny_diffusion, trained_net

import bandprobe as bp
from bandprobe.core.randomness import Draws


def purifier(pipeline=None, **options):
    return bp.build("diffusion", model=pipeline or tiny_diffusion(), **options)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize(("t", "timesteps"), [(0.1, [99, 66, 33]), (3, [2, 1, 0]), (250, [249])])
def test_the_steps_are_those_of_the_library(prediction, t, timesteps, monkeypatch):
    pipeline, x = tiny_diffusion(prediction), patterns(3)[0]
    draws, scheduler = Draws.of(0, torch.arange(3)), pipeline.scheduler
    ours = purifier(pipeline, t=t, steps=len(timesteps)).transform(x, draws)
    noises = iter([*(draws.fork("timestep", each).normal(3, 12, 12) for each in timesteps), torch.zeros_like(x)])
    monkeypatch.setattr("diffusers.schedulers.scheduling_ddpm.randn_tensor", lambda *_, **__: next(noises))
    scheduler.set_timesteps(timesteps=timesteps)
    state = scheduler.add_noise(2 * x - 1, next(noises), scheduler.timesteps[:1])
    for each in scheduler.timesteps:
        state = scheduler.step(pipeline.unet.eval()(state, each).sample, each, state).prev_sample
    torch.testing.assert_close(ours, (state + 1) / 2, atol=2e-4, rtol=0)


def test_the_gradient_is_exact_and_its_memory_does_not_grow_with_the_steps():
    def saved_values(steps):
        sizes, x = [], patterns(2)[0].requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()) or each, lambda x: x):
            purifier(steps=steps)(x)
        return sum(sizes) / x.numel()

    assert saved_values(20) - saved_values(10) <= 20 < saved_values(1)  # an image or two a step, and no activations
    defense, x = purifier(tiny_diffusion(clip_sample=False), steps=3, seed=0).double(), patterns(1)[0].double()
    assert torch.autograd.gradcheck(defense, x.requires_grad_(), fast_mode=True)


def test_behind_a_smoothing_it_removes_that_noise_in_one_step():
    defense, seen = purifier(), []
    defense.unet.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    bp.defend(trained_net(), "smoothing(0.25, draws=40)", defense)(torch.full((1, 3, 12, 12), 0.5))
    ((noisy, timestep),) = seen
    kept = float(tiny_diffusion().scheduler.alphas_cumprod[timestep])
    assert ((1 - kept) / kept) ** 0.5 == pytest.approx(0.5, rel=0.01)
    assert float(noisy.std()) == pytest.approx((1 - kept) ** 0.5, rel=0.02)


@pytest.mark.parametrize("hidden", [False, True])
def test_auto_searches_with_fewer_steps_and_matches_exact_gradients(hidden):
    defense, net, data, threat, rows = purifier(t=20, steps=4), trained_net(), patterns(8), bp.Threat(0.05), []
    model = torch.nn.Sequential(defense, net) if hidden else bp.defend(net, defense)
    rival = bp.evaluate(bp.defend(net, defense), data, threat, attack="pgd(5)")
    defense.unet.register_forward_pre_hook(lambda _, inputs: rows.append((inputs[1], inputs[0].requires_grad)))
    result = bp.evaluate(model, data, threat)
    assert 0 < result.robust_accuracy <= rival.robust_accuracy + 0.04 < result.clean_accuracy
    assert rows.count((19, True)) > 2 * rows.count((14, True))  # only the whole purifier takes the second step


def test_a_folder_loads_and_anything_else_is_refused(tmp_path):
    pipeline, x = tiny_diffusion(), patterns(2)[0]
    pipeline.save_pretrained(tmp_path / "good")
    pipeline.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    assert torch.equal(bp.build(f"diffusion('{tmp_path / 'good'}', seed=1)")(x), purifier(pipeline, seed=1)(x))
    assert pipeline.unet.training and all(each.requires_grad for each in pipeline.unet.parameters())
    for build, message in [
        (lambda: purifier(tmp_path / "pickled"), r"no diffusion_pytorch_model\.safetensors"),
        (lambda: purifier(Wrapped(trained_net())), "Give a Hub id"),
        (lambda: purifier(t=1001), "timestep up to 1000"),
        (lambda: purifier()(torch.rand(1, 3, 16, 16)), r"shape \(3, 12, 12\)"),
    ]:
        with pytest.raises(bp.InputError, match=message):
            build()


@pytest.mark.hub
def test_the_default_model_removes_noise_from_real_images(reference):
    x = reference.images("cifar10_test", 2)[0]
    purified = bp.build("diffusion(steps=1, seed=0)")(x)
    assert 0.01 < (purified - x).square().mean().sqrt() < 0.05  # the noise was 0.17
