import argparse
import json
import os
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

import pytest
import safetensors.torch
import skimage.data
import timm
import torch
import torchvision
from helpers import patterns, trained_net
from PIL import Image

import bandprobe as bp

UNTRAINED = "helpers:untrained_net"


class Hostile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "packed",
    [
        lambda state: state,
        lambda state: {"state_dict": {"loss.weight": torch.ones(4)} | {f"model.{k}": v for k, v in state.items()}},
        lambda state: {"epoch": 3, "state_dict": state, "args": argparse.Namespace(rate=0.1, out=Path())},
        lambda state: {"model": {f"module.{key}": value for key, value in state.items()}},
        lambda state: {"state_dict": {f"net._orig_mod.{key}": value for key, value in state.items()}},
    ],
)
def test_checkpoints_as_people_save_them(packed, net, data, tmp_path):
    torch.save(packed(net.state_dict()), tmp_path / "w.pt")
    assert torch.equal(bp.load_model(UNTRAINED, weights=tmp_path / "w.pt").eval()(data[0]), net(data[0]))


def test_the_head_is_sized_to_fit(tmp_path):
    three, x = trained_net(3), patterns(4)[0]
    safetensors.torch.save_file(three.state_dict(), tmp_path / "w.safetensors")
    assert torch.equal(bp.load_model(UNTRAINED, weights=tmp_path / "w.safetensors").eval()(x), three(x))


def test_bad_checkpoints_are_clear_errors_and_run_nothing(net, tmp_path):
    torch.save(net.state_dict(), tmp_path / "whole.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "whole.pt").read_bytes()[:900])
    (tmp_path / "page.pt").write_text("\n<!DOCTYPE html><html>Sign in</html>")
    (tmp_path / "cut.safetensors").write_bytes(safetensors.torch.save(net.state_dict())[:900])
    torch.save({"state_dict": net.state_dict(), "extra": Hostile(tmp_path / "ran")}, tmp_path / "code.pt")
    torch.save(dict(list(net.state_dict().items())[1:]), tmp_path / "partial.pt")
    torch.save(trained_net(shape=(1, 12, 12)).state_dict(), tmp_path / "other.pt")
    causes = {
        "cut.pt": "cut off", "page.pt": "web page", "cut.safetensors": "not a whole", "code.pt": "would run code",
        "partial.pt": "lacks 1 .* '0.weight'", "other.pt": "does not fit", "absent.pt": "no file",
    }  # fmt: skip
    for name, cause in causes.items():
        with pytest.raises(bp.InputError, match=cause):
            bp.load_model(UNTRAINED, weights=tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_model_in_a_file_may_import_its_neighbours(tmp_path):
    (tmp_path / "my_layers.py").write_text("from torch import nn\nflat = nn.Flatten()")
    (tmp_path / "mine.py").write_text("from my_layers import flat\ndef build():\n    return flat")
    assert bp.load_model(f"{tmp_path}/mine.py:build")(torch.ones(1, 1, 1, 2)).tolist() == [[1, 1]]
    with pytest.raises(bp.InputError, match="Did you mean 'build'"):
        bp.load_model(f"{tmp_path}/mine.py:biuld")


def test_a_hub_that_cannot_be_reached(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(bp.InputError, match="Check the name and the connection"):
        bp.load_model("timm/not-in-the-cache")


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(skimage.data.chelsea()).save(tmp_path / "cat.png")
    return tmp_path / "cat.png"


def ours(model, photo):
    return model(bp.load_data(photo, model)[0][None])


def test_a_fine_tuned_torchvision_model(photo, tmp_path):
    tuned = torchvision.models.resnet18(num_classes=5).eval()
    torch.save(tuned.state_dict(), tmp_path / "five.pt")
    model = bp.load_model("torchvision:resnet18", weights=tmp_path / "five.pt")
    wanted = tuned(torchvision.models.ResNet18_Weights.DEFAULT.transforms()(Image.open(photo))[None])
    torch.testing.assert_close(ours(model, photo), wanted, atol=1e-4, rtol=1e-4)
    assert (model.info.classes, model.info.class_names) == (5, None)


def test_a_local_timm_folder_with_its_own_names(photo, tmp_path):
    network = timm.create_model("test_resnet", num_classes=2).eval()
    timm.models._hub.save_for_hf(network, tmp_path / "m", {"label_names": ["cat", "dog"]}, safe_serialization=True)
    model = bp.load_model(tmp_path / "m")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    torch.testing.assert_close(ours(model, photo), network(transform(Image.open(photo))[None]))
    assert model.info.class_names == ("cat", "dog")


@pytest.mark.parametrize("processor", ["ViTImageProcessor", "ConvNextImageProcessor"])
def test_a_local_transformers_folder_equals_its_own_pipeline(processor, photo, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    network = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)).eval()
    prepare = getattr(transformers, processor)(size=32, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.1])
    network.save_pretrained(tmp_path / "m"), prepare.save_pretrained(tmp_path / "m")
    wanted = network(**prepare(Image.open(photo), return_tensors="pt")).logits
    torch.testing.assert_close(ours(bp.load_model(tmp_path / "m"), photo), wanted)


@pytest.mark.hub
def test_a_hub_model_equals_timms_pipeline_and_forgets_its_names_when_fine_tuned(photo, tmp_path):
    try:
        model = bp.load_model("timm/resnet18.a1_in1k")
    except bp.InputError as error:
        if "connection" not in str(error):
            raise
        pytest.skip("the Hugging Face Hub cannot be reached")
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    torch.testing.assert_close(ours(model, photo), network(transform(Image.open(photo))[None]))
    assert "cat" in model.info.class_names[ours(model, photo).argmax()]
    network.reset_classifier(5)
    torch.save(network.state_dict(), tmp_path / "five.pt")
    tuned = bp.load_model("timm/resnet18.a1_in1k", weights=tmp_path / "five.pt")
    assert ours(tuned, photo).shape == (1, 5) and tuned.info.class_names is None


def test_a_weight_file_cannot_name_code_to_run(tmp_path):
    (tmp_path / "evil.py").write_text(f"open('{tmp_path}/ran', 'w')\ndef f(): pass")
    description = {"format": 1, "architecture": {"kind": "named", "name": f"{tmp_path}/evil.py:f"}}
    safetensors.torch.save_file({}, tmp_path / "model.safetensors", {"bandprobe": json.dumps(description)})
    with pytest.raises(bp.InputError):
        bp.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "packed",
    [
        lambda state, other: [state, {"rate": 0.1}, 3],
        lambda state, other: {"module": state, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}},
        lambda state, other: {"model": {"depth": 3}, "run": {"params": state, "params_ema": other}},
        lambda state, other: {"n_averaged": torch.tensor(3)} | {f"module.{k}": v for k, v in state.items()},
        lambda state, other: {"model": state, "at": datetime.now(UTC), "history": defaultdict(list, loss=[1.0])},
    ],
)
def test_weights_are_found_wherever_a_script_put_them(packed, net, data, tmp_path):
    other = {key: value * 0 for key, value in net.state_dict().items()}
    torch.save(packed(net.state_dict(), other), tmp_path / "w.pt")
    assert torch.equal(bp.load_model(UNTRAINED, weights=tmp_path / "w.pt").eval()(data[0]), net(data[0]))
