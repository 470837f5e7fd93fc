import copy
import io
import json
import pickle
import zipfile

import pytest
import torch
from helpers import patterns, trained_net, untrained_net
from test_model_files import Hostile
from torch import nn
from zoo_checks import saved_transformer

import bandprobe as bp
from bandprobe.core.fingerprints import fingerprint
from bandprobe.models.identity import ingredients

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")
needs_raw_weights = pytest.mark.skipif(torch.__version__ < "2.9", reason="older exports pickle their weights")
X, Y = patterns(24)
THREAT = bp.Threat(14 / 255)


class ChannelsLast(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x.permute(0, 3, 1, 2))


def outcome(model, **settings):
    result = bp.evaluate(model, (X, Y), THREAT, attack="pgd(steps=5)", **settings)
    return result.clean_accuracy, result.robust_accuracy


@pytest.fixture(scope="module")
def wanted():
    clean, robust = outcome(trained_net())
    assert 0.1 < robust < 0.9
    return clean, robust


def assert_travels(model):
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(X), model(X))
        assert fingerprint(ingredients(other)) == fingerprint(ingredients(model))


def to_onnx(net, path, example=X[:1], dynamic=True, **settings):
    for library in ("onnx", "onnxruntime", "onnx2torch"):
        pytest.importorskip(library)
    settings = {"dynamo": False, "opset_version": 17, **settings}
    axes = {"dynamic_axes": {"x": {0: "n"}}} if dynamic else {}
    torch.onnx.export(net.eval(), (example,), str(path), input_names=["x"], verbose=False, **axes, **settings)
    return path


SAVERS = {
    "onnx": to_onnx,
    "onnx for one image": lambda net, path: to_onnx(net, path, dynamic=False),
    "onnx for five, NHWC": lambda net, path: to_onnx(ChannelsLast(net), path, X[:5].permute(0, 2, 3, 1), False),
    "onnx with a softmax": lambda net, path: to_onnx(nn.Sequential(net, nn.Softmax(1)), path),
    "onnx of opset 20": lambda net, path: to_onnx(net, path, opset_version=20),
    "pt scripted": lambda net, path: torch.jit.script(net).save(str(path)),
    "pt traced": lambda net, path: torch.jit.trace(net, X[:1]).save(str(path)),
    "pt frozen": lambda net, path: torch.jit.freeze(torch.jit.script(net)).save(str(path)),
    "pt2 for five, NHWC": lambda net, path: torch.export.save(
        torch.export.export(ChannelsLast(net), (X[:5].permute(0, 2, 3, 1).contiguous(),)), path
    ),
    "pt2 for 3 to 7": lambda net, path: torch.export.save(
        torch.export.export(net, (X[:4],), dynamic_shapes=({0: torch.export.Dim("n", min=3, max=7)},)), path
    ),
}


@pytest.mark.parametrize("form", [pytest.param(f, marks=[needs_raw_weights] * f.startswith("pt2")) for f in SAVERS])
def test_a_whole_model_in_a_file_gives_its_originals_figure(form, net, wanted, tmp_path):
    SAVERS[form](net, path := tmp_path / f"m.{form.split()[0]}")
    model = bp.load_model(path)
    assert outcome(model) == wanted and model.info.files == (path.resolve(),)
    assert_travels(model)
    with pytest.raises(bp.InputError, match="Give it as the model"):
        bp.load_model(net, weights=path)


def test_frozen_and_exported_modules_give_their_originals_figure(net, wanted):
    program = torch.export.export(net, (X[:1],))
    for model in (torch.jit.freeze(torch.jit.script(net)), program, program.module()):
        assert outcome(model) == wanted


@pytest.mark.parametrize("form", ["onnx", "pt frozen"])
def test_the_fingerprint_follows_weights_that_are_out_of_sight(form, net, tmp_path):
    found = []
    for each in (net, untrained_net().eval()):
        SAVERS[form](each, path := tmp_path / f"m.{form.split()[0]}")
        found += [fingerprint(ingredients(bp.load_model(path))) for _ in range(2)]
    assert found[0] == found[1] != found[2]


def runtime_scores(path, x):
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path))
    return torch.cat([torch.from_numpy(session.run(None, {"x": each[None].numpy()})[0]) for each in x])


def gradient(model, log=False):
    scores = model(x := X.clone().requires_grad_())
    scores = (scores + 1e-30).log() if log else scores
    return torch.autograd.grad((scores[:, 0] - scores[:, 1]).sum(), x)[0].flatten(1)


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_an_int8_file_is_judged_as_it_is_and_attacked_through_its_rounding(form, softmax, net, wanted, tmp_path):
    to_onnx(nn.Sequential(net, *[nn.Softmax(1)] * softmax), source := tmp_path / "float.onnx")
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": X.numpy()}, {"x": patterns(64, 1)[0].numpy()}])

        def get_next(self):
            return next(self.batches, None)

    path = tmp_path / "int8.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(
            source, path, Reader(), quantization.QuantFormat[form], per_channel=True, reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )  # fmt: skip
    model = bp.load_model(path)
    assert torch.equal(model(X), runtime_scores(path, X))
    assert torch.equal(model(X.clone().requires_grad_()).argmax(1), model(X).argmax(1))
    assert torch.cosine_similarity(gradient(model, softmax), gradient(net)).median() > 0.9
    result = bp.evaluate(model, (X, Y), THREAT, attack="pgd(steps=5)")
    assert result.robust_accuracy == pytest.approx(wanted[1], abs=2.1 / 24)


def test_repeated_weights_and_newer_operators_convert(tmp_path):
    torch.manual_seed(0)
    first = nn.Conv2d(3, 3, 3, padding="same")
    layers = [first, nn.GELU(), copy.deepcopy(first), nn.GELU("tanh"), nn.Mish(), nn.Conv2d(3, 8, 2, padding="same")]
    net = nn.Sequential(
        *layers, nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 4)
    )
    model = bp.load_model(to_onnx(net, tmp_path / "m.onnx", opset_version=20))
    torch.testing.assert_close(gradient(model), gradient(net), atol=1e-5, rtol=1e-3)


def test_a_float16_file(net, tmp_path):
    path = to_onnx(copy.deepcopy(net).half(), tmp_path / "m.onnx", X[:1].half())
    model = bp.load_model(path)
    assert torch.equal(model(X), runtime_scores(path, X.half()).float())
    assert torch.cosine_similarity(gradient(model), gradient(net)).min() > 0.99


def test_an_onnx_model_that_takes_uint8(net, tmp_path):
    class Levels(ChannelsLast):
        def forward(self, x):
            return super().forward(x.float() / 255)

    levels = (X * 255).round().byte()
    model = bp.load_model(to_onnx(Levels(net), tmp_path / "m.onnx", levels.permute(0, 2, 3, 1)))
    torch.testing.assert_close(model(X), net(levels / 255), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradient(model), gradient(net), atol=1e-4, rtol=1e-3)


def test_an_onnx_model_that_cannot_be_converted_stops_with_remedies_that_work(net, wanted, tmp_path):
    class Unknown(ChannelsLast):
        def forward(self, x):
            return self.net(x + 0 * x.tril())

    model = bp.load_model(to_onnx(Unknown(net), tmp_path / "m.onnx"))
    with pytest.raises(bp.InputError, match=r"Trilu.*--source.*no-gradients"):
        outcome(model)
    assert outcome(model, source=net) == wanted
    assert bp.evaluate(model, (X, Y), THREAT, attack="square(queries=20)", assume="no-gradients").clean_accuracy == 1
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "m.onnx").read_bytes()[:500])
    with pytest.raises(bp.InputError, match="Cannot load the ONNX model"):
        bp.load_model(tmp_path / "cut.onnx")


def test_a_torchscript_program_that_writes_files_is_refused(tmp_path):
    class Writer(nn.Module):
        def forward(self, x):
            torch.save(x, "written.pt")
            return x

    torch.jit.script(Writer()).save(str(tmp_path / "m.pt"))
    with pytest.raises(bp.InputError, match="reaches other files"):
        bp.load_model(tmp_path / "m.pt")


@needs_raw_weights
def test_an_export_file_is_never_unpickled_or_evaluated(net, tmp_path):
    ran, original = tmp_path / "ran", io.BytesIO()
    torch.export.save(torch.export.export(net, (X[:2],), dynamic_shapes=({0: torch.export.Dim("n")},)), original)
    torch.save(Hostile(ran), hostile := io.BytesIO())
    code = f"__import__('os').mkdir({str(ran)!r})"

    def loaded(member, change):
        with zipfile.ZipFile(original) as source, zipfile.ZipFile(tmp_path / "m.pt2", "w") as archive:
            for name in source.namelist():
                archive.writestr(name, change(source.read(name)) if name.endswith(member) else source.read(name))
        return bp.load_model(tmp_path / "m.pt2")

    def swap(old, new):
        return lambda content: content.replace(old.encode(), new.encode())

    quoted = json.dumps(code)[1:-1]
    for member, change in [
        ("sample_inputs/model.pt", lambda _: hostile.getvalue()),
        ("model.json", swap('"guards_code": [', f'"guards_code": ["{quoted}"')),
    ]:
        torch.testing.assert_close(loaded(member, change)(X), net(X))
    for member, change in [
        ("weights_config.json", swap('"use_pickle": false', '"use_pickle": true')),
        ("model.json", swap("Symbol(", f"{quoted} or Symbol(")),
        ("model.json", swap("torch.ops.aten.linear.default", "torch.os.mkdir")),
        ("model.json", swap('"0.weight"', f'"0.weight; {quoted}"')),
    ]:
        with pytest.raises(bp.InputError, match="could run code"):
            loaded(member, change)
    assert not ran.exists()


@needs_raw_weights
def test_an_exported_transformers_model(tmp_path):
    pytest.importorskip("transformers")
    network, inputs = saved_transformer("vit", tmp_path)
    torch.export.save(torch.export.export(network, (inputs,)), tmp_path / "m.pt2")
    torch.testing.assert_close(bp.load_model(tmp_path / "m.pt2")(inputs), network(inputs).logits)


@needs_raw_weights
def test_an_export_in_training_mode_is_refused(tmp_path):
    net = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(432, 2))
    torch.export.save(torch.export.export(net, (X[:2],)), tmp_path / "m.pt2")
    with pytest.raises(bp.InputError, match="training mode"):
        bp.load_model(tmp_path / "m.pt2")


class Ending(nn.Module):
    def __init__(self, net, ending):
        super().__init__()
        self.net, self.ending = net, ending

    def forward(self, x):
        return self.ending(self.net, x)


@pytest.mark.parametrize("ranking", [lambda scores: scores.softmax(1).topk(3), lambda scores: scores.argmax(1)])
def test_an_onnx_model_that_returns_a_ranking(ranking, net, wanted, tmp_path):
    to_onnx(Ending(net, lambda net, x: ranking(net(x))).eval(), tmp_path / "m.onnx")
    assert outcome(bp.load_model(tmp_path / "m.onnx")) == wanted


@pytest.mark.parametrize("freeze", [False, True])
def test_a_program_that_returns_its_features_first(freeze, net, wanted, tmp_path):
    program = torch.jit.trace(Ending(net, lambda net, x: (net[:-1](x), net(x))).eval(), X[:1])
    (torch.jit.freeze(program) if freeze else program).save(tmp_path / "m.pt")
    assert outcome(bp.load_model(tmp_path / "m.pt")) == wanted


@pytest.mark.parametrize("ending", [lambda net, x: net(x).squeeze().log_softmax(1), lambda net, x: net(x).view(2, 4)])
def test_a_model_that_fails_on_a_later_batch_size(ending, net):
    model = Ending(net, ending).eval()
    assert outcome(model, batch_size=len(X) - 1) == outcome(net, batch_size=len(X) - 1)


def test_a_failing_program_shows_its_own_error(net, tmp_path):
    torch.jit.trace(Ending(net, lambda net, x: net(x).view(1, 4)).eval(), X[:1]).save(tmp_path / "m.pt")
    with pytest.raises(bp.InputError, match=r"invalid for input of size.*--batch-size 1"):
        outcome(bp.load_model(tmp_path / "m.pt"))
