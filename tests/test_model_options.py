import json
import re

import numpy as np
import pytest
import torch
from helpers import linear_problem, save_folder, untrained_net
from torch import nn
from torch.nn.utils import prune

import bandprobe as bp
from bandprobe.core.fingerprints import fingerprint
from bandprobe.models.adapter import Adapter
from bandprobe.models.failures import call_failure
from bandprobe.models.identity import ingredients
from bandprobe.models.subsets import check_among
from bandprobe.networks.weights import save_tensors


def test_bgr_swaps_the_channels_and_then_normalises(net, data):
    x, mean = data[0], torch.tensor([0.1, 0.2, 0.4])
    model = bp.load_model(net, bgr=True, mean=mean.tolist())
    wanted = net(x.flip(1) - mean.view(3, 1, 1))
    for each in (model, bp.load_model(model), bp.load_model(bp.defend(model))):
        torch.testing.assert_close(each(x), wanted)
    with pytest.raises(bp.InputError, match="inside the defences"):
        bp.load_model(bp.defend(net), bgr=True)


@pytest.mark.parametrize("probabilities", [False, True])
def test_among_gives_the_exact_figure_of_the_classes_that_are_left(probabilities):
    torch.manual_seed(0)
    among, eps, layer, x = [1, 4, 5], 0.012, nn.Linear(36, 8), 0.2 + 0.6 * torch.rand(40, 1, 6, 6)
    with torch.no_grad():
        layer.weight -= layer.weight.mean(1, keepdim=True)
        layer.bias.zero_()[0] = 3  # class 0 would always win
        scores, weights = layer(x.flatten(1))[:, among], layer.weight[among]
    best = scores.argmax(1)
    margins = scores.amax(1, keepdim=True) - scores - eps * (weights[best, None] - weights).abs().sum(2)
    wanted = float((margins >= 0).all(1).float().mean())
    model = bp.load_model(nn.Sequential(nn.Flatten(), layer, *[nn.Softmax(1)] * probabilities).eval(), among=among)
    y = torch.tensor(among)[best]
    result = bp.evaluate(model, (x, y), bp.Threat(eps))
    assert 0.2 < wanted < 0.9 and result.robust_accuracy == pytest.approx(wanted) and result.clean_accuracy == 1
    assert not any("reworks" in note for note in result.warnings)
    assert torch.equal(model(x).argmax(1), y) and torch.equal(bp.defend(model)(x).argmax(1), y)


def test_among_takes_names_ids_numbers_files_and_folders(tmp_path):
    scores = torch.zeros(1000)
    scores[1], scores[999] = 1, 2

    def network(x):
        return scores + 1e-3 * x.mean((1, 2, 3))[:, None]

    folder = save_folder(tmp_path / "a", torch.rand(3, 3, 8, 8), torch.tensor([0, 1, 1]), ["n01440764", "n01443537"])
    (tmp_path / "ids.txt").write_text("n01440764 tench, Tinca tinca\nn01443537 goldfish\n")
    for among in (
        [1, 0],
        "0,1",
        np.arange(2),
        "Tench,goldfish",
        {"n01440764", "n01443537"},
        tmp_path / "ids.txt",
        folder,
    ):
        model = bp.load_model(network, among=among)
        assert model.info.among == (0, 1)
    assert bp.evaluate(model, folder, bp.Threat(1 / 255), attack="noise").clean_accuracy == pytest.approx(2 / 3)
    assert bp.load_model(network, classes=1001, among=folder).info.among == (1, 2)
    assert bp.load_model(network, classes="3,2,1", among="3,2").info.among == (0, 1)
    for among, cause in {
        "tench,goldfsh": "goldfish",
        "1,1": "at least 2",
        "1,1000": "beyond",
        "tench,crane": "could",
    }.items():
        with pytest.raises(bp.InputError, match=cause):
            bp.load_model(network, classes=1000, among=among)
    with pytest.raises(bp.InputError, match="leaves out, such as 7"):
        check_among(torch.tensor([0, 7]), model.info.among)


def test_bgr_and_among_are_kept_by_a_weight_file_and_change_the_fingerprint(net, data, tmp_path):
    model = bp.load_model(net, bgr=True, among=[0, 2], classes=4, size=12, mean=0.5)
    save_tensors(tmp_path / "w.safetensors", net.state_dict(), {"card": {}, **model.description()})
    again = bp.load_model(untrained_net().eval(), weights=tmp_path / "w.safetensors")
    assert torch.equal(again(data[0]), model(data[0])) and again.info.among == (0, 2)
    options = ({}, {"bgr": True}, {"among": [0, 2]}, {"among": [0, 1]})
    assert len({fingerprint(ingredients(bp.load_model(net, **each))) for each in options}) == 4


def test_a_keras_class_index_gives_plain_names(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"1": ["n01443537", "goldfish"], "0": ["n01440764", "tench"]}))
    assert bp.load_model(nn.Flatten(), classes=tmp_path / "c.json").info.class_names == ("tench", "goldfish")


@pytest.mark.parametrize(
    ("trained", "other"),
    [("net.", "ema.module."), ("", "ema."), ("unet.", "model_ema."), ("model.", "model.ema."), ("net.", "aux.")],
)
def test_the_trained_copy_is_loaded_and_not_the_averaged_one(trained, other, net, data, tmp_path):
    copies = ((other, untrained_net()), (trained, net))
    torch.save({prefix + k: v for prefix, each in copies for k, v in each.state_dict().items()}, tmp_path / "w.pt")
    assert torch.equal(bp.load_model(untrained_net().eval(), weights=tmp_path / "w.pt")(data[0]), net(data[0]))


def test_two_copies_that_nothing_tells_apart_are_refused(net, tmp_path):
    torch.save({p + k: v for p in ("student.", "teacher.") for k, v in net.state_dict().items()}, tmp_path / "w.pt")
    with pytest.raises(bp.InputError, match=r"both 'student.' and 'teacher.'"):
        bp.load_model(net, weights=tmp_path / "w.pt")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_pickle_protocol_loads_and_none_runs_code(protocol, net, data, tmp_path):
    from test_model_files import Hostile

    extras = {"best": np.float32(0.9), "counts": np.arange(3), "name": "collections", "long": "x" * 300}
    torch.save({**extras, "model": net.state_dict()}, tmp_path / "w.pt", pickle_protocol=protocol)
    assert torch.equal(bp.load_model(untrained_net().eval(), weights=tmp_path / "w.pt")(data[0]), net(data[0]))
    torch.save({"model": net.state_dict(), "x": Hostile(tmp_path / "ran")}, tmp_path / "w.pt", pickle_protocol=protocol)
    with pytest.raises(bp.InputError, match="would run code"):
        bp.load_model(net, weights=tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_from_numpy_1(net, data, tmp_path):
    content = {"model": net.state_dict(), "best": np.float64(0.9), "rng": np.zeros(4, np.uint32), "on": np.True_}
    torch.save(content, path := tmp_path / "w.pt", _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    assert b"numpy.core.multiarray" in path.read_bytes()
    assert torch.equal(bp.load_model(untrained_net().eval(), weights=path)(data[0]), net(data[0]))


def test_a_checkpoint_with_one_damaged_byte_is_refused(net, tmp_path):
    torch.save(net.state_dict(), path := tmp_path / "w.pt")
    content = bytearray(path.read_bytes())
    content[content.index(net[0].weight.detach().numpy().tobytes()) + 3] ^= 1
    path.write_bytes(content)
    with pytest.raises(bp.InputError, match=r"damaged.*CRC"):
        bp.load_model(net, weights=path)


def test_pruned_models_and_their_checkpoints(tmp_path):
    model, x, y = linear_problem(classes=3)
    plain = nn.Sequential(nn.Flatten(), nn.Linear(36, 3, bias=False)).double()
    prune.l1_unstructured(model[1], "weight", 0.3)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    y = model(x).argmax(1)
    models = [model, *(bp.load_model(each, weights=tmp_path / "w.pt") for each in (model, plain))]
    assert all(torch.equal(each(x), model(x)) for each in models)
    assert len({bp.evaluate(each, (x, y), bp.Threat(0.02), attack="pgd").robust_accuracy for each in models}) == 1


def advice(model, images):
    with pytest.raises(Exception) as caught:
        Adapter(model)(images)
    return str(call_failure(model, images, caught.value))


@pytest.mark.parametrize("normalised", [False, True])
def test_the_advice_for_a_failing_model_works_when_followed(normalised):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.Flatten(), nn.Linear(128, 3)).eval()
    x, threat = torch.rand(8, 3, 32, 32), bp.Threat(2 / 255)

    def loaded(network):
        return bp.load_model(network, mean=(0.1, 0.2, 0.3)) if normalised else network

    def figure(network, images=x, **settings):
        data = bp.load_data((images, loaded(net)(x).argmax(1)), size=settings.pop("size", None))
        return bp.evaluate(loaded(network), data, threat, attack="fgsm", checks=False, **settings).robust_accuracy

    def nhwc(images):
        return net(images.permute(0, 3, 1, 2))

    def single(images):
        return net(images.reshape(1, 3, 32, 32))

    said = advice(loaded(nhwc), x[:2])
    expression = re.search(r"NHWC.* on (x\..*\))\.", said)[1]
    assert "RuntimeError" in said and "--size" not in said
    assert figure(lambda x: nhwc(eval(expression))) == figure(net)
    assert "--batch-size 1" in advice(loaded(single), x[:2]) and figure(single, batch_size=1) == figure(net)
    assert "--size 32" in advice(loaded(net), torch.rand(2, 3, 20, 20))
    figure(net, torch.rand(8, 3, 20, 20), size=32)
    said = advice(loaded(lambda images: {}["lost"]), x[:2])
    assert "KeyError: 'lost'" in said and "--" not in said


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("0 yak\n1 sea lion\n2 cat\n3 dog\n", ("yak", "sea lion", "cat", "dog")),
        ("id,name\n2,sea lion\n1,yak\n3,cat\n4,dog\n", ("yak", "sea lion", "cat", "dog")),
        ("yak,sea lion,cat,dog\n", ("yak", "sea lion", "cat", "dog")),
        ("1 star\n2 stars\n3 stars\n4 stars", ("1 star", "2 stars", "3 stars", "4 stars")),
    ],
)
def test_class_files_that_number_their_names(text, names, net, tmp_path):
    (tmp_path / "labels.txt").write_text(text)
    assert bp.load_model(net, classes=tmp_path / "labels.txt").info.class_names == names


def test_statistics_may_be_written_as_the_messages_write_them(net):
    assert bp.load_model(net, mean="0.5,0.25,0.75", std="0.5").mean.flatten().tolist() == [0.5, 0.25, 0.75]


def test_among_matches_accents_as_labels_do(net, data, tmp_path):
    folder = save_folder(tmp_path, data[0][:2], data[1][:2], ["cafe\u0301", "b"])  # as macOS spells it
    model = bp.load_model(net, classes=["a", "b", "c", "caf\u00e9"], among=folder)
    assert model.info.among == (1, 3) == tuple(bp.load_data(folder, model).all_labels().tolist())
