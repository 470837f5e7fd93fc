import io
import re

import numpy as np
import png
import pytest
import tifffile
import torch
from helpers import generator, patterns, trained_net
from PIL import Image, ImageOps
from torchvision import transforms

import bandprobe as bp
from bandprobe.data.encoding import encode_png
from bandprobe.data.pictures import Framing
from bandprobe.models.classifier import ModelInfo


def values(low, high, dtype, shape=(3, 6, 5)):
    drawn = np.random.default_rng(0).uniform(low, high, shape)
    drawn.reshape(len(drawn), -1)[0, :2] = low, high
    return drawn.astype(dtype)


def write_png(path, image):
    png.from_array(image.reshape(len(image), -1).tolist(), "RGB;16" if image.ndim == 3 else "L;16").save(path)


def write_pnm(path, image, white=65535):
    header = f"P{5 + (image.ndim == 3)} {image.shape[1]} {image.shape[0]} {white}\n"
    path.write_bytes(header.encode() + image.astype(">u2").tobytes())


def write_tiff(path, image, **options):
    tifffile.imwrite(path, image, photometric="rgb" if image.ndim == 3 else "minisblack", **options)


WRITERS = {
    "png": write_png,
    "pnm": write_pnm,
    "tif": write_tiff,
    "big.tif": lambda path, image: write_tiff(path, image, byteorder=">", compression="zlib"),
    "lzw.tif": lambda path, image: Image.fromarray(image).save(path, compression="tiff_lzw"),
}


def saved(root, images, form):
    for number, image in enumerate(images):
        WRITERS[form](root / f"{number}.{form}", image)
    return root


def as_colour(images):
    return torch.tensor(images if images.ndim == 4 else images[..., None].repeat(3, 3)).permute(0, 3, 1, 2).float()


@pytest.mark.parametrize(
    ("form", "colour", "dtype", "low", "high", "levels"),
    [
        *[(form, False, "uint16", 0, 4095, 4095) for form in WRITERS],
        *[(form, True, "uint16", 0, 4095, 4095) for form in ("png", "pnm", "tif")],
        ("tif", False, "int16", -1024, 3071, 4095),
        ("lzw.tif", False, "int32", -1024, 3071, 4095),
        ("big.tif", False, "float32", 0, 255, 65535),
        ("tif", True, "float64", -1, 1, 65535),
    ],
)
def test_an_unclear_range_stops_and_the_offered_one_is_right(form, colour, dtype, low, high, levels, tmp_path):
    images = values(low, high, dtype, (3, 6, 5, 3) if colour else (3, 6, 5))
    with pytest.raises(bp.InputError, match="-bit") as stop:
        bp.load_data(saved(tmp_path, images, form))
    data = bp.load_data(tmp_path, range=re.search(r"--range (\S+)", str(stop.value))[1])
    torch.testing.assert_close(data.peek(3).images, as_colour((images - low) / (high - low)))
    assert (data.levels, data.options["range"], data.notes) == (levels, [low, high], ())


@pytest.mark.parametrize(("form", "dtype", "high"), [("png", "uint16", 65535), ("tif", "float32", 1)])
def test_a_plain_range_needs_no_option_and_holds_for_dark_images_too(form, dtype, high, tmp_path):
    images = values(0, high, dtype)
    images[2] = images[2] / 100
    data = bp.load_data(saved(tmp_path, images, form))
    torch.testing.assert_close(data.peek(3).images, as_colour(images / high))
    assert data.levels == 65535


def test_a_pgm_states_its_range(tmp_path):
    write_pnm(tmp_path / "a.pgm", (images := values(0, 1023, "uint16"))[0], 1023)
    torch.testing.assert_close(bp.load_data(tmp_path).peek(1).images, as_colour(images[:1] / 1023))


def test_stray_pixels_do_not_set_the_scale(tmp_path):
    floats, counts = values(0, 1, "float32"), values(0, 4095, "uint16")
    floats[1, 0, 0], counts[:, 3, 0] = 1.001, 65535
    for form, images, high in (("tif", floats, 1), ("png", counts, 4095)):
        (root := tmp_path / form).mkdir()
        with pytest.raises(bp.InputError, match="--range 0,1 " if high == 1 else "--range 0,4095 "):
            bp.load_data(saved(root, images, form))
        data = bp.load_data(root, range=(0, high))
        torch.testing.assert_close(data.peek(3).images, as_colour(images / high).clamp(0, 1))
        assert "were clipped" in data.notes[0]


def test_nan_pages_and_bad_ranges_are_refused(tmp_path, folder):
    tifffile.imwrite(tmp_path / "nan.tif", np.float32([[0, np.nan]]))
    tifffile.imwrite(tmp_path / "stack.tif", values(0, 255, "uint8", (5, 6, 7)))
    for data, span, cause in (
        (tmp_path / "nan.tif", (0, 1), "nan.tif holds NaN"),
        (tmp_path / "stack.tif", None, "has 5 pages"),
        (folder, (0, 4095), "have 8 bits"),
        (folder, "9,1", "black and of white"),
        (bp.load_data(folder), (0, 4095), "loaded already"),
    ):
        with pytest.raises(bp.InputError, match=cause):
            bp.load_data(data, range=span)


def test_a_preview_page_is_no_second_image(tmp_path):
    image = values(0, 65535, "uint16", (1, 8, 8))
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(image[0])
        tiff.write(image[0, ::2, ::2], subfiletype=1)
    torch.testing.assert_close(bp.load_data(tmp_path).peek(1).images, as_colour(image / 65535))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_files_are_turned_as_pillow_turns_others(orientation, tmp_path):
    small = values(0, 255, "uint8", (6, 5, 3))
    write_tiff(tmp_path / "a.tif", small.astype("uint16") * 257, extratags=[(274, "H", 1, orientation)])
    (picture := Image.fromarray(small)).getexif()[274] = orientation
    wanted = as_colour(np.array(ImageOps.exif_transpose(picture))[None] / 255)
    torch.testing.assert_close(bp.load_data(tmp_path).peek(1).images, wanted)


def test_twelve_bit_files_give_the_figure_of_their_pixels(tmp_path):
    net, (x, y) = trained_net(shape=(1, 12, 12)), patterns(24, shape=(1, 12, 12))
    x = ((x + torch.rand(x.shape, generator=generator()) / 255).clamp(0, 1) * 4095).round()
    for number, image in enumerate(x):
        write_png(tmp_path / f"{number}.png", image[0].int().numpy())
    (tmp_path / "labels.csv").write_text("".join(f"{number}.png,{label}\n" for number, label in enumerate(y.tolist())))
    pictures = [(Image.open(tmp_path / f"{number}.png"), label) for number, label in enumerate(y.tolist())]
    wanted = bp.evaluate(net, (x / 4095, y), bp.Threat(0.04), attack="pgd(5)")
    assert 0 < wanted.robust_accuracy < 1
    grey = bp.load_model(net, mean=[0], std=[1])
    grey.info = ModelInfo(channels=1)
    for form in (tmp_path, (x.numpy().astype("uint16"), y), pictures):
        data = bp.load_data(form, grey, range=(0, 4095))
        assert torch.equal(bp.evaluate(grey, data, bp.Threat(0.04), attack="pgd(5)").robust, wanted.robust)
        assert data.levels == 4095


def test_resizing_keeps_the_depth(tmp_path):
    ramp = np.tile(np.arange(2000, 2032, dtype="uint16"), (32, 1))  # within two 8-bit levels
    write_png(tmp_path / "a.png", ramp)
    crop = transforms.Compose([transforms.Resize(16), transforms.CenterCrop(8), transforms.PILToTensor()])
    own = Framing(ModelInfo(size=(8, 8), prepare=crop), range=(0, 4095)).read(tmp_path / "a.png")
    resized = [bp.load_data(form, size=16, range=(0, 4095))[0][0, 0, 4:12] for form in (tmp_path, ramp[None, None])]
    for row in (own[0, 0], *resized):
        assert (row * 4095 - torch.arange(2008.5, 2024, 2)).abs().max() < 0.51


@pytest.mark.parametrize("levels", [255, 1023, 4095, 65535])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_an_encoded_image_loads_back_with_no_option(levels, channels, tmp_path):
    steps = torch.randint(levels + 1, (channels, 7, 9), generator=generator())
    (tmp_path / "a.png").write_bytes(content := encode_png(steps / levels, levels))
    data = bp.load_data(tmp_path, bp.load_model(trained_net(), size=4))
    assert torch.equal(data[0], steps / levels) and data.levels == levels and data.is_attacked()
    assert content == encode_png(steps, levels) and Image.open(io.BytesIO(content)).size == (9, 7)


def test_floats_that_were_bytes_have_their_grid(data):
    x, y = data
    for images, levels in ((x, 255), (x * 0.99, 65535)):
        pairs = list(zip(images, y, strict=True))
        assert [bp.load_data(form).levels for form in ((images, y), pairs, iter(pairs))] == [levels] * 3


@pytest.mark.parametrize("bits", [12, 16])
def test_a_tiff_whose_lowest_value_is_white(bits, tmp_path):
    white = 2**bits - 1
    shown = np.linspace(0, white, 64).astype(np.uint16).reshape(8, 8)
    tifffile.imwrite(tmp_path / "a.tif", white - shown, photometric="miniswhite")
    Image.fromarray(white - shown).save(tmp_path / "b.tif", compression="tiff_lzw", tiffinfo={262: 0})
    images = bp.load_data(tmp_path, range=(0, white)).peek(2).images
    assert torch.allclose(images, torch.from_numpy(shown / white).float(), atol=1e-6)
