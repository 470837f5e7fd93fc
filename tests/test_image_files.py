import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from helpers import Wrapped, patterns, picture, save_folder, trained_net
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import bandprobe as bp

THREAT = bp.Threat(0.03)


def quick(model, data, **options):
    return bp.evaluate(model, data, THREAT, attack="noise", **options)


def shown(path):
    return bp.load_data(path)[0] * 255


def test_class_folders_in_torchvisions_order_with_litter(net, folder):
    for name in (".DS_Store", "a/._000.png", "a/Thumbs.db", ".ipynb_checkpoints/x.png", "__MACOSX/a/y.png"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("not an image")
    (folder / "b/001.png").rename(folder / "b/001.PNG")
    result = quick(net, bp.load_data(folder))
    assert (result.summary["images"], result.clean_accuracy, result.warnings) == (24, 1, [])


@pytest.mark.parametrize(
    "names",
    [
        ["n01440764", "n02102040", "n03028079", "n03888257"],
        ["Tench", "English_springer", "church", "chute"],
        ["0", "217", "497", "701"],
    ],
)
def test_a_few_of_imagenets_classes_map_to_the_models_indices(names, net, data, tmp_path):
    wide = Wrapped(
        net, after=lambda z: z.new_full((len(z), 1000), -99).index_copy(1, torch.tensor([0, 217, 497, 701]), z)
    )
    result = quick(wide, save_folder(tmp_path, *data, names))
    assert result.clean_accuracy == 1 and sorted(result.summary["settings"]["folder_classes"].values()) == [
        0,
        217,
        497,
        701,
    ]


def test_folders_follow_the_models_names(net, data, tmp_path):
    save_folder(tmp_path, *data, ["zebra", "Ant", "sea_lion", "bee"])
    assert quick(bp.load_model(net, classes="zebra,ant,sea lion,bee"), tmp_path).clean_accuracy == 1
    with pytest.raises(bp.InputError, match=r"no class 'bee'\. Did you mean 'beet'"):
        quick(bp.load_model(net, classes="zebra,ant,sea lion,beet"), tmp_path)


def test_an_image_folder_or_an_npz_with_its_own_order_follows_the_models_names(net, data, tmp_path):
    x, y = data
    model = bp.load_model(net, classes={"zebra": 0, "ant": 1, "yak": 2, "bee": 3})
    images = ImageFolder(save_folder(tmp_path / "f", x[y != 1], y[y != 1], model.info.class_names), ToTensor())
    np.savez(tmp_path / "d.npz", x=x, y=3 - y, classes=model.info.class_names[::-1])
    for form in (images, DataLoader(images, 4, shuffle=True), tmp_path / "d.npz"):
        assert quick(model, form).clean_accuracy == 1


def test_a_name_that_imagenet_uses_twice_and_a_lone_folder_are_refused(net, data, tmp_path):
    with pytest.raises(bp.InputError, match=r"'cardigan' could be class 264 .* or 474"):
        quick(Wrapped(net, after=lambda z: z.repeat(1, 250)), save_folder(tmp_path / "a", *data, ["cardigan"] * 4))
    with pytest.raises(bp.InputError, match="give that folder itself"):
        quick(net, save_folder(tmp_path / "b", *data, ["images"] * 4))


def test_two_swapped_classes_stop_the_run(net, data, tmp_path):
    with pytest.raises(bp.InputError, match="folder 'b' as class 2, folder 'c' as class 1 gives 100%"):
        quick(net, save_folder(tmp_path, *data, "acbd"))


def test_a_missing_class_folder_stops_the_run_but_an_unused_output_does_not(tmp_path):
    net, (x, y) = trained_net(11), patterns(33, classes=11)
    save_folder(tmp_path, x[y != 9], y[y != 9], "abcdefghijk")
    with pytest.raises(bp.InputError, match="names 10 classes and the model uses more of its 11"):
        quick(net, tmp_path)
    assert quick(bp.load_model(net, classes=list("abcdefghijk")), tmp_path).clean_accuracy > 0.9
    too_wide = Wrapped(net, after=lambda z: z.index_fill(1, torch.tensor(9), -99)[:, [*range(9), 10, 9]])
    assert quick(too_wide, tmp_path).clean_accuracy > 0.9


def test_a_trailing_slash_names_the_same_run(net, data, tmp_path):
    photos, out = save_folder(tmp_path / "photos", *data, "abcd"), tmp_path / "out"
    first, second = (bp.evaluate(net, f"{photos}{end}", bp.Threat(0.01), attack="fgsm", out=out) for end in ("/", ""))
    assert torch.equal(first.robust, second.robust)


def test_ten_sorted_before_two_stops_the_run_until_the_order_is_given(tmp_path):
    net, order = trained_net(11), sorted(map(str, range(11)))
    save_folder(tmp_path, *patterns(66, classes=11), order)
    with pytest.raises(bp.InputError, match="class order looks wrong"):
        quick(net, tmp_path)
    assert quick(bp.load_model(net, classes=order), tmp_path).clean_accuracy > 0.9


def test_limit_takes_a_seeded_sample(folder):
    first, again, other = (bp.load_data(folder, limit=6, seed=seed).peek(6) for seed in (0, 0, 1))
    assert first.names == again.names != other.names and len(first.labels.unique()) > 1


def test_unlabelled_images_use_the_models_predictions(net, folder):
    result = quick(net, folder / "b")
    assert result.columns["label"].tolist() == [1] * 6 and "no labels" in result.verdict


def test_grey_files_reach_a_grey_model(tmp_path):
    shape = (1, 12, 12)
    assert quick(trained_net(shape=shape), save_folder(tmp_path, *patterns(8, shape=shape), "abcd")).clean_accuracy == 1


def test_a_broken_image_is_named(net, folder):
    whole = (folder / "c/002.png").read_bytes()
    for content in (whole[: len(whole) // 2], b"", b"<html>"):
        (folder / "c/002.png").write_bytes(content)
        with pytest.raises(bp.InputError, match=r"c/002\.png"):
            quick(net, folder)


def test_layouts_that_would_mislead(net, folder, tmp_path):
    picture(torch.rand(3, 9, 9)).save(folder / "d/small.png")
    with pytest.raises(bp.InputError, match="--size"):
        quick(net, folder)
    assert quick(net, bp.load_data(folder, size=12)).summary["images"] == 25
    shutil.copytree(folder, tmp_path / "set/train")
    with pytest.raises(bp.InputError, match="splits"):
        bp.load_data(tmp_path / "set")
    (folder / "d/small.png").rename(folder / "small.png")
    with pytest.raises(bp.InputError, match="outside them"):
        bp.load_data(folder)


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(side, tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (tmp_path / "big.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    with pytest.raises(bp.InputError, match="150,000,000 pixels"):
        bp.load_data(tmp_path)


def test_encodings_load_as_a_viewer_shows_them(tmp_path):
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGBA", (2, 2), (200, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.new("RGB", (2, 2), (0, 102, 204)).quantize().save(tmp_path / "palette.gif")
    Image.new("CMYK", (2, 2), (255, 0, 0, 0)).save(tmp_path / "cyan.tif")
    Image.fromarray(np.full((2, 2), 100, np.int32)).save(tmp_path / "wide.tif")
    colours = {
        "deep.png": [100] * 3,
        "wide.tif": [100] * 3,
        "clear.png": [255] * 3,
        "palette.gif": [0, 102, 204],
        "cyan.tif": [0, 255, 255],
    }
    for name, colour in colours.items():
        assert shown(tmp_path / name)[:, 0, 0].tolist() == colour
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.array([[0, 255]], np.uint8)).save(tmp_path / "turned.png", exif=exif)
    assert shown(tmp_path / "turned.png")[0].tolist() == [[0], [255]]


def test_real_files_in_many_formats(real_data):
    formats = real_data / "formats"
    assert sum(map(len, bp.load_data(formats, size=16).batches(64))) == sum(
        path.name != "LICENSE" for path in formats.glob("*/*")
    )
    alike = [
        ("exif/Landscape_1.jpg", "exif/Landscape_6.jpg", 5), ("exif/Landscape_1.jpg", "exif/Landscape_8.jpg", 5),
        ("pillow/pil_sample_rgb.jpg", "pillow/pil_sample_cmyk.jpg", 25), ("pillow/hopper.png", "pillow/hopper.gif", 6),
        ("pngsuite/basn6a16.png", "pngsuite/basi6a16.png", 0), ("pngsuite/tbrn2c08.png", "pngsuite/tbbn2c16.png", 1),
        ("pngsuite/tbbn3p08.png", "pngsuite/tbrn2c08.png", 1),
    ]  # fmt: skip
    for first, second, tolerance in alike:
        assert (shown(formats / first) - shown(formats / second)).abs().mean() <= tolerance, second
    for name in ("tbbn0g04", "tbwn0g16", "tbgn2c16"):  # a logo on a transparent ground
        logo = shown(formats / f"pngsuite/{name}.png")
        assert logo[:, 0, 0].tolist() == [255] * 3 and logo.min() < 64
