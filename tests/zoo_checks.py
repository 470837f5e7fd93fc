"""Networks with random weights, and comparisons of what bandprobe loads with their own libraries' pipelines."""

from unittest import mock

import skimage.data
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

import bandprobe as bp

PHOTO = Image.fromarray(skimage.data.chelsea())
_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "image_size": 32}
_CROP = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
_SQUARE = {"size": {"height": 40, "width": 40}, "crop_size": {"height": 32, "width": 32}, "do_center_crop": True}
_EXACT = {"size": {"height": 32, "width": 32}}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_NARROW = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
# By family: the model's class, its settings, and its processor's name and settings.
TRANSFORMERS = {
    "efficientnet": ("EfficientNetForImageClassification", _NARROW, "EfficientNet", _SQUARE),
    "efficientnet-offset": (
        "EfficientNetForImageClassification", _NARROW, "EfficientNet",
        _SQUARE | {"rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False},
    ),
    "mobilevit": (
        "MobileViTForImageClassification", {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7}, "MobileViT",
        {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}},
    ),
    "deit-distilled": ("DeiTForImageClassificationWithTeacher", _VIT, "DeiT", _SQUARE),
    "vit": ("ViTForImageClassification", _VIT, "ViT", {"size": 32}),
    "beit": ("BeitForImageClassification", _VIT, "Beit", _SQUARE),
    "dinov2": ("Dinov2ForImageClassification", _VIT, "Bit", _CROP),
    "resnet": ("ResNetForImageClassification", _STAGES, "ConvNext", {"size": 32}),
    "convnextv2": ("ConvNextV2ForImageClassification", _STAGES | {"num_stages": 2}, "ConvNext", {"size": 32}),
    "mobilenet_v1": ("MobileNetV1ForImageClassification", {"depth_multiplier": 0.25}, "MobileNetV1", _CROP),
    "mobilenet_v2": ("MobileNetV2ForImageClassification", {"depth_multiplier": 0.25}, "MobileNetV2", _CROP),
    "swin": ("SwinForImageClassification", {"embed_dim": 6, "depths": [1, 1], "num_heads": [1, 1]}, "ViT", {}),
    "poolformer": ("PoolFormerForImageClassification", {"depths": [1] * 4}, "PoolFormer", {}),
    "levit": ("LevitForImageClassificationWithTeacher", {"depths": [1] * 3}, "Levit", {}),
    "segformer": ("SegformerForImageClassification", {"depths": [1] * 4}, "Segformer", {"size": 64}),
    "clip": ("CLIPForImageClassification", {"vision_config": _VIT}, "CLIP", _CROP),
    "siglip": ("SiglipForImageClassification", {"vision_config": _VIT}, "Siglip", _EXACT),
}  # fmt: skip


def enlivened(network, inputs):
    """Fresh networks often have zero heads or vanishing activations, whose scores would match any input's."""
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.kaiming_uniform_(layer.weight)
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.momentum = 1.0
                nn.init.ones_(layer.weight)
        if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in network.modules()):
            network.train()(torch.cat([inputs, inputs.flip(1, 2), torch.randn_like(inputs)]))
    return network.eval()


@torch.no_grad()
def assert_same(model, scores, inputs, folder):
    """`model` on the photo's file gives `scores` of `inputs`, far more closely than those of swapped colours."""
    PHOTO.save(folder / "photo.png", compress_level=0)
    got, wanted = model(bp.load_data(folder / "photo.png", model)[0][None]), scores(inputs)
    assert got.shape == wanted.shape
    assert (got - wanted).abs().max() < 0.01 * (scores(inputs.flip(1)) - wanted).abs().max()


def as_pretrained(name, tag="DEFAULT"):
    """What torchvision builds for its own weights, with only the download left out, and its preprocessing."""
    weights = torchvision.models.get_model_weights(name)[tag]
    with (
        mock.patch.object(torchvision.models.WeightsEnum, "get_state_dict", return_value={}),
        mock.patch.object(nn.Module, "load_state_dict"),
    ):
        return torchvision.models.get_model(name, weights=weights), weights.transforms()


def check_torchvision(name, folder):
    network, transform = as_pretrained(name)
    network = enlivened(network, inputs := transform(PHOTO)[None])
    torch.save(network.state_dict(), folder / "w.pt")
    assert_same(bp.load_model(f"torchvision:{name}", weights=folder / "w.pt"), network, inputs, folder)


def check_timm(name, folder, classes=5):
    network = timm.create_model(name, num_classes=classes)
    inputs = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(PHOTO)[None]
    timm.models._hub.save_for_hf(enlivened(network, inputs), folder / "m", safe_serialization=True)
    assert_same(model := bp.load_model(folder / "m"), network, inputs, folder)
    network = enlivened(timm.create_model(name, num_classes=3), inputs)
    torch.save(network.state_dict(), folder / "w.pt")
    assert_same(bp.load_model(folder / "m", weights=folder / "w.pt"), network, inputs, folder)
    return model


def saved_transformer(family, folder, classes=5):
    import transformers

    name, settings, processor, options = TRANSFORMERS[family]
    kind, processor = getattr(transformers, name), getattr(transformers, f"{processor}ImageProcessor")(**options)
    inputs = processor(PHOTO, return_tensors="pt")["pixel_values"]
    network = enlivened(kind(kind.config_class(num_labels=classes, **settings)), inputs)
    network.save_pretrained(folder), processor.save_pretrained(folder)
    return network, inputs


def check_transformers(family, folder):
    network, inputs = saved_transformer(family, folder / "m")
    assert_same(bp.load_model(folder / "m"), lambda x: network(x).logits, inputs, folder)
    tuned, _ = saved_transformer(family, folder / "tuned", classes=3)
    torch.save(tuned.state_dict(), folder / "w.pt")
    for weights in (folder / "w.pt", folder / "tuned" / "model.safetensors"):
        assert_same(bp.load_model(folder / "m", weights=weights), lambda x: tuned(x).logits, inputs, folder)
