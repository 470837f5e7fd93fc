import copy
import json
import math
from unittest import mock

import pytest
import safetensors.torch
import timm
import torch
import torchvision
import zoo_checks
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from zoo_checks import PHOTO, as_pretrained, assert_same, saved_transformer

import bandprobe as bp
from bandprobe.models.heads import resize_head
from bandprobe.models.zoos import from_torchvision


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ["googlenet", "mnasnet0_5"])
def test_torchvision_networks_with_weights_equal_their_pipelines(name, tmp_path):
    zoo_checks.check_torchvision(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("inception_v3", "DEFAULT"), ("maxvit_t", "DEFAULT"), ("vit_h_14", "DEFAULT"),
        ("vit_h_14", "IMAGENET1K_SWAG_LINEAR_V1"), ("vit_b_16", "IMAGENET1K_SWAG_E2E_V1"),
    ],
)  # fmt: skip
def test_torchvision_networks_are_built_as_for_their_own_weights(name, tag):
    with torch.device("meta"):
        wanted, transform = as_pretrained(name, tag)
        model = from_torchvision(name, state := wanted.state_dict())
    assert {k: v.shape for k, v in model.network.state_dict().items()} == {k: v.shape for k, v in state.items()}
    assert getattr(model.network, "transform_input", None) == getattr(wanted, "transform_input", None)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (transform.mean, transform.std))
    torch.testing.assert_close((model.info.prepare(PHOTO) / 255 - mean) / std, transform(PHOTO))


@pytest.mark.parametrize("saved_with", [True, False])
def test_auxiliary_heads_may_be_there_or_not(saved_with, tmp_path):
    saved = torchvision.models.googlenet(aux_logits=saved_with, num_classes=3, init_weights=False).eval()
    torch.save(saved.state_dict(), tmp_path / "w.pt")
    own = torchvision.models.googlenet(aux_logits=not saved_with, init_weights=False).eval()
    x = torch.rand(1, 3, 32, 32)
    assert torch.equal(bp.load_model(own, weights=tmp_path / "w.pt")(x), saved(x))


def test_a_timm_model_with_one_logit(tmp_path):
    model = zoo_checks.check_timm("test_resnet", tmp_path, classes=1)
    x = torch.rand(4, 3, 160, 160)
    result = bp.evaluate(model, (x, (model(x)[:, 0] > 0).long()), bp.Threat(1 / 255), attack="noise")
    assert result.clean_accuracy == 1


@pytest.mark.parametrize("family", ["efficientnet", "efficientnet-offset", "mobilevit", "deit-distilled"])
def test_transformers_models_equal_their_pipelines(family, tmp_path):
    pytest.importorskip("transformers")
    zoo_checks.check_transformers(family, tmp_path)


def test_mobilevit_takes_rgb_arrays(tmp_path):
    transformers = pytest.importorskip("transformers")
    network, _ = saved_transformer("mobilevit", tmp_path)
    levels = torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    inputs = transformers.MobileViTImageProcessor(do_resize=False, do_center_crop=False)(levels, return_tensors="pt")
    torch.testing.assert_close(bp.load_model(tmp_path)(levels[None] / 255), network(**inputs).logits, atol=1e-3, rtol=0)


def test_both_heads_of_a_distilled_network_are_resized():
    network = timm.create_model("deit_tiny_distilled_patch16_224", depth=1, img_size=32).eval()
    resize_head(network, 3)
    assert network(torch.rand(1, 3, 32, 32)).shape == (1, 3)


@pytest.mark.parametrize(("error", "words"), [(GatedRepoError, "gated.*access"), (RepositoryNotFoundError, "spelling")])
def test_a_gated_model_is_not_called_a_typo(error, words, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock.Mock(side_effect=error("no", response=mock.Mock())))
    with pytest.raises(bp.InputError, match=words):
        bp.load_model("someone/model")


def adapted(network, folder, **settings):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(network, peft.LoraConfig(r=2, init_lora_weights=False, **settings)).eval()
    for weight in filter(lambda each: each.requires_grad, model.parameters()):
        torch.nn.init.uniform_(weight, -1 / math.sqrt(len(weight)), 1 / math.sqrt(len(weight)))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def test_a_peft_folder_on_a_backbone_with_a_head_of_its_own(tmp_path):
    transformers = pytest.importorskip("transformers")
    network, inputs = saved_transformer("vit", tmp_path / "base")
    network.vit.save_pretrained(tmp_path / "base")

    def base():
        return transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base", num_labels=3)

    tuned = adapted(base(), tmp_path / "lora", target_modules=["query", "q_proj"], modules_to_save=["classifier"])
    for model in (bp.load_model(tmp_path / "lora"), bp.load_model(tmp_path / "base", weights=tmp_path / "lora")):
        assert_same(model, lambda x: tuned(x).logits, inputs, tmp_path)
        assert model.info.classes == 3
    adapted(base(), tmp_path / "headless", target_modules=["query", "q_proj"])
    with pytest.raises(bp.InputError, match="modules_to_save"):
        bp.load_model(tmp_path / "headless")


def test_a_lora_in_the_names_of_transformers_4(tmp_path):
    transformers = pytest.importorskip("transformers")
    _, inputs = saved_transformer("vit", tmp_path / "base")
    base = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base")
    tuned = adapted(base, tmp_path, target_modules=["query", "q_proj"], modules_to_save=["classifier"])
    weights, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    new, old = "layers.0.attention.q_proj", "encoder.layer.0.attention.attention.query"
    state = safetensors.torch.load(weights.read_bytes())
    weights.write_bytes(safetensors.torch.save({key.replace(new, old): value for key, value in state.items()}))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["query"]}))
    assert_same(bp.load_model(tmp_path), lambda x: tuned(x).logits, inputs, tmp_path)
    weights.write_bytes(safetensors.torch.save({key: value for key, value in state.items() if "lora_B" not in key}))
    with pytest.raises(bp.InputError, match="does not fit"):
        bp.load_model(tmp_path)


def test_a_peft_folder_for_a_model_of_ones_own(net, data, tmp_path):
    tuned = adapted(copy.deepcopy(net), tmp_path, target_modules=["0"])
    before = net(data[0])
    torch.testing.assert_close(bp.load_model(net, weights=tmp_path)(data[0]), tuned(data[0]), atol=1e-3, rtol=1e-4)
    assert torch.equal(net(data[0]), before)
    with pytest.raises(bp.InputError, match="--model BASE --weights"):
        bp.load_model(tmp_path)
    with pytest.raises(bp.InputError, match="does not fit"):
        bp.load_model(torch.nn.Sequential(torch.nn.Conv2d(3, 5, 1)), weights=tmp_path)
