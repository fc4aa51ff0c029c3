"""Images as a viewer shows them, and the cache of decoded files."""

import os
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from conftest import TINY, shared, write_dicom, write_folder
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

import ltmed
from ltmed import LtmedError
from ltmed.data import cache, store
from ltmed.data.images import is_image, open_measured, open_picture, to_square

RAMP = np.linspace(0, 4095, 256).round().astype(np.uint16).reshape(16, 16)
SHOWN = np.arange(256).reshape(16, 16, 1)


def test_sixteen_bits_survive(tmp_path):
    Image.fromarray(np.linspace(300, 4095, 256).astype(np.uint16)[None]).save("ramp.png")
    assert ltmed.read_image("ramp.png").ravel().tolist() == list(range(256))


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20), "red").save("turned.jpg", exif=exif)
    assert ltmed.read_image("turned.jpg").shape == (40, 20, 3)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_every_mode_gives_the_same_pixels(mode):
    pixels = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
    Image.fromarray(pixels).convert(mode).save("picture.png")
    assert np.array_equal(ltmed.read_image("picture.png"), pixels[..., None])


def test_several_frames_are_refused():
    Image.new("L", (8, 8)).save("stack.tif", save_all=True, append_images=[Image.new("L", (8, 8), 9)])
    with pytest.raises(LtmedError, match="stack.tif.*several frames"):
        ltmed.read_image("stack.tif")


@given(st.integers(1, 90), st.integers(1, 90), st.integers(8, 40))
def test_the_aspect_ratio_is_kept(height, width, side):
    lit = to_square(np.full((height, width, 3), 255, np.uint8), side, 1)[..., 0] > 0
    scale = side / max(height, width)
    assert abs(lit.any(1).sum() - height * scale) <= 1 and abs(lit.any(0).sum() - width * scale) <= 1


@pytest.mark.parametrize(
    ("name", "channels"), [("a.png", [0, 0, 0]), ("a.png", [0, 1]), ("a.png", [0, 0, 0, 1]), ("a.tif", [0, 0, 0])]
)
def test_twelve_bits_survive_in_colour_and_alpha_files(name, channels):
    deep = np.dstack([RAMP, np.full_like(RAMP, 65_535)])[..., channels].copy()
    Path(name).write_bytes(
        imagecodecs.png_encode(deep) if name == "a.png" else imagecodecs.tiff_encode(deep, photometric="rgb")
    )
    assert np.array_equal(ltmed.read_image(name), SHOWN)


@pytest.mark.parametrize(("compression", "extra"), [(None, []), ("lzw", []), ("lzw", ["unspecified"])])
@pytest.mark.parametrize("is_planar", [False, True])
def test_a_twelve_bit_colour_tiff_matches_its_eight_bit_copy_in_every_layout(compression, is_planar, extra):
    colours = np.dstack([SHOWN, 255 - SHOWN, SHOWN // 2]).reshape(8, 32, 3)
    deep = np.rint(np.dstack([colours, *[SHOWN.reshape(8, 32)] * len(extra)]) * 4095 / 255).astype(np.uint16)
    layout = {"planarconfig": "separate" if is_planar else "contig", "compression": compression, "extrasamples": extra}
    for orientation in range(1, 9):
        stored, tags = np.moveaxis(deep, -1, 0) if is_planar else deep, [(274, "H", 1, orientation, True)]
        tifffile.imwrite("deep.tif", stored, photometric="rgb", extratags=tags, **layout)
        Image.fromarray(colours.astype(np.uint8)).save("plain.tif", tiffinfo={274: orientation})
        assert np.array_equal(ltmed.read_image("deep.tif"), ltmed.read_image("plain.tif"))


def test_a_deep_tiff_with_white_as_zero_is_inverted():
    Image.fromarray(RAMP).save("negative.tif", tiffinfo={262: 0})
    assert np.array_equal(ltmed.read_image("negative.tif"), 255 - SHOWN)


@pytest.mark.parametrize("tags", [{}, {"WindowCenter": [2048, 100], "WindowWidth": [4096, 10]}])
def test_both_monochromes_decode_alike(tags):
    write_dicom("two.dcm", RAMP, bits=12, **tags)
    write_dicom("IM0001", 4095 - RAMP, "MONOCHROME1", bits=12, **tags)
    assert np.array_equal(ltmed.read_image("two.dcm"), SHOWN) and np.array_equal(ltmed.read_image("IM0001"), SHOWN)


def item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return [dataset]


RESCALE, WINDOW = {"RescaleSlope": 2, "RescaleIntercept": -1000}, {"WindowCenter": 0.5, "WindowWidth": 501}
ENHANCED = item(PixelValueTransformationSequence=item(**RESCALE), FrameVOILUTSequence=item(**WINDOW))


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (RESCALE | WINDOW, [0, 25, 178, 255]),
        ({"SharedFunctionalGroupsSequence": ENHANCED}, [0, 25, 178, 255]),
        (RESCALE | {"Modality": "CT"}, [25, 102, 140, 204]),
        (RESCALE | {"Modality": "CT", "WindowCenter": None, "WindowWidth": None}, [25, 102, 140, 204]),
        ({"PresentationLUTShape": "INVERSE"}, [255, 146, 91, 0]),
    ],
)
def test_grey_values_follow_rescale_and_window(tags, expected):
    write_dicom("scan.dcm", np.array([[100, 400, 550, 800]], np.int16), **tags)  # -800, -200, 100 and 600 HU.
    np.testing.assert_allclose(ltmed.read_image("scan.dcm").ravel(), expected, atol=1)


def test_a_voi_table_and_oblong_pixels_are_applied():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [3, 10, 8])
    table.add_new("LUTData", "US", [20, 40, 250])
    write_dicom("table.dcm", np.array([[0, 11, 266]], np.uint16), VOILUTSequence=[table])
    assert ltmed.read_image("table.dcm").ravel().tolist() == [20, 40, 250]
    write_dicom("tall.dcm", RAMP, PixelSpacing=[0.4, 0.2])
    assert ltmed.read_image("tall.dcm").shape == (32, 16, 1)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=12)),
        (uid.JPEGExtended12Bit, lambda pixels: imagecodecs.jpeg8_encode(pixels, level=100, bitspersample=12)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True)),
    ],
)
def test_compressed_dicom_decodes_and_damage_is_one_message(syntax, encode):
    dataset, encoded = write_dicom("scan.dcm", RAMP, bits=12), bytes(encode(RAMP))
    dataset.file_meta.TransferSyntaxUID = syntax
    for name, content in [("scan.dcm", encoded), ("damaged.dcm", encoded[:4] + bytes(40))]:
        dataset.add_new("PixelData", "OB", encapsulate([content]))
        dataset.save_as(name, enforce_file_format=True)
    np.testing.assert_allclose(ltmed.read_image("scan.dcm"), SHOWN, atol=1)
    with pytest.raises(LtmedError, match="Cannot read the image damaged.dcm"):
        ltmed.read_image("damaged.dcm")


@pytest.mark.parametrize(
    ("photometric", "header"),
    [("YBR_FULL_422", header) for header in ("none", "Adobe", "JFIF and Adobe")]
    + [("RGB", header) for header in ("Adobe", "JFIF and Adobe", "untransformed")],
)
@pytest.mark.filterwarnings("ignore:The .0028,0004.")
def test_a_dicom_jpeg_has_its_colours_converted_once(photometric, header):
    pixels = np.full((16, 16, 3), (180, 70, 40), np.uint8)
    Image.fromarray(pixels).save("plain.jpg", quality=95, keep_rgb=header == "untransformed")
    stream = Path("plain.jpg").read_bytes()
    jfif, adobe = stream[2:20], b"\xff\xee\x00\x0eAdobe\x00\x64" + bytes(4) + b"\x01"
    markers = {"none": b"", "Adobe": adobe, "JFIF and Adobe": jfif + adobe, "untransformed": jfif}
    dataset = write_dicom("skin.dcm", pixels, "RGB", PhotometricInterpretation=photometric)
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    dataset.add_new("PixelData", "OB", encapsulate([stream[:2] + markers[header] + stream[20:]]))
    dataset.save_as("skin.dcm", enforce_file_format=True)
    np.testing.assert_allclose(ltmed.read_image("skin.dcm").astype(int), pixels, atol=2)


def look_up_table(outputs, first, bits, word):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [len(outputs), first, bits])
    table.add_new("LUTData", *(("OW", outputs.astype(word).tobytes()) if word else ("US", outputs.tolist())))
    return [table]


@pytest.mark.parametrize("word", [None, "<u2", "u1"])
@pytest.mark.parametrize("sequence", ["VOILUTSequence", "ModalityLUTSequence"])
def test_a_long_table_of_bytes_is_applied_packed_or_not(sequence, word):
    falling = 255 - np.rint(np.arange(4096) * 255 / 4095).astype(int)
    write_dicom("table.dcm", RAMP + 7, **{sequence: look_up_table(falling, 7, 8, word)})
    assert np.array_equal(ltmed.read_image("table.dcm"), 255 - SHOWN)


@pytest.mark.parametrize("width", [0.02, 1, 3])
def test_a_narrow_window_over_fractions_is_exact(width):
    window = {"WindowCenter": width / 2, "WindowWidth": width}
    write_dicom("map.dcm", RAMP, RescaleSlope=f"{width / 4095:.6e}", RescaleIntercept=0, **window)
    assert np.array_equal(ltmed.read_image("map.dcm"), SHOWN)


def write_floats(path, values, **tags):
    dataset = write_dicom(path, np.zeros(values.shape, np.uint16), BitsAllocated=8 * values.itemsize, **tags)
    del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
    setattr(dataset, "FloatPixelData" if values.itemsize == 4 else "DoubleFloatPixelData", values.tobytes())
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"WindowCenter": 0.5, "WindowWidth": 1}, [0, 0, 51, 204, 255]),
        ({"WindowCenter": 1, "WindowWidth": 10}, [0, 76, 107, 122, 204]),
        ({}, [0, 0, 61, 92, 255]),
        ({"Modality": "CT", "RescaleSlope": 1000, "RescaleIntercept": 0}, [0, 0, 153, 230, 255]),
    ],
)
def test_float_pixels_follow_their_window(kind, tags, expected):
    write_floats("map.dcm", np.array([[np.nan, -1, 0.2, 0.8, 4]], kind), **tags)
    np.testing.assert_allclose(ltmed.read_image("map.dcm").ravel(), expected, atol=1)


@pytest.mark.parametrize(("value", "limit"), [(-3000, -2000), (-2000, -3000), (2**16 - 3000, 2**16 - 2000)])
def test_a_range_of_padding_takes_no_part_in_the_scale(value, limit):
    pixels = np.vstack([RAMP, np.linspace(-3000, -2000, 64).reshape(4, 16)]).astype(np.int16)
    dataset = write_dicom("scan.dcm", pixels)
    dataset.add_new("PixelPaddingValue", "SS" if value < 0 else "US", value)
    dataset.add_new("PixelPaddingRangeLimit", "SS" if value < 0 else "US", limit)
    dataset.save_as("scan.dcm", enforce_file_format=True)
    write_floats("map.dcm", pixels.astype(np.float32), FloatPixelPaddingValue=-3e3, FloatPixelPaddingRangeLimit=-2e3)
    for name in ("scan.dcm", "map.dcm"):
        assert np.array_equal(ltmed.read_image(name), np.vstack([SHOWN, np.zeros((4, 16, 1))]))


@pytest.mark.parametrize("encoding", ["implicit", "explicit", "big endian", "with file header"])
def test_dicom_needs_no_preamble_and_no_extension(encoding):
    dataset = write_dicom("whole.dcm", RAMP)
    if encoding == "with file header":
        Path("IM1").write_bytes(Path("whole.dcm").read_bytes()[132:])
    else:
        del dataset.file_meta
        is_little = encoding != "big endian"
        dataset.PixelData = RAMP.astype("<u2" if is_little else ">u2").tobytes()
        dataset.save_as("IM1", implicit_vr=encoding == "implicit", little_endian=is_little)
    assert b"DICM" not in Path("IM1").read_bytes()
    assert is_image("IM1") and np.array_equal(ltmed.read_image("IM1"), SHOWN)


@pytest.mark.parametrize(
    "content", [b"", b"notes", bytes(200), b"\0\0\0\1Bud1", np.arange(8, 99, dtype="<u2").tobytes()]
)
def test_other_files_without_an_extension_are_no_images(content):
    Path("other").write_bytes(content)
    assert not is_image("other")


@pytest.mark.parametrize("name", ["grey.png", "grey.tif", "grey.dcm", "colour.png"])
def test_hot_and_dead_pixels_do_not_set_the_scale(name):
    pixels, expected = np.tile(RAMP + 9000, (2, 2)), np.tile(SHOWN, (2, 2, 1))
    pixels[3, 3:6], expected[3, 3:6, 0] = [65_535, 40_000, 0], [255, 255, 0]
    if name == "grey.dcm":
        write_dicom(name, pixels)
    else:
        imagecodecs.imwrite(name, np.dstack([pixels] * 3) if name == "colour.png" else pixels)
    assert np.array_equal(ltmed.read_image(name), expected)
    # A model that was saved without a scale still sees the whole range.
    np.testing.assert_allclose(ltmed.read_image(name, scale=None)[..., 0], pixels / 257, atol=1)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("deep", [False, True])
def test_a_thumbnail_in_a_tiff_is_no_frame(is_first, deep):
    pixels = np.dstack([RAMP if deep else SHOWN.astype(np.uint8)] * 3)
    pages = [(pixels, 0), (np.zeros((4, 4, 3), np.uint8), 1)]
    with tifffile.TiffWriter("slide.tif") as file:
        for page, kind in pages[::-1] if is_first else pages:
            file.write(page, subfiletype=kind, photometric="rgb")
    assert np.array_equal(ltmed.read_image("slide.tif"), SHOWN)


def test_ybr_becomes_rgb():
    write_dicom("red.dcm", np.full((2, 2, 3), (76, 85, 255), np.uint8), "YBR_FULL")
    np.testing.assert_allclose(ltmed.read_image("red.dcm")[0, 0], [255, 0, 0], atol=2)


def test_volumes_and_clips_are_refused(tmp_path):
    write_dicom("clip.dcm", np.stack([RAMP] * 3))
    with pytest.raises(LtmedError, match=r"clip.dcm.*several frames \(3\)"):
        ltmed.read_image("clip.dcm")
    Path("scans/tumour").mkdir(parents=True)
    Path("scans/tumour/brain.nii.gz").touch()
    for read in (lambda: ltmed.read_image("scans/tumour/brain.nii.gz"), lambda: ltmed.load_data("scans")):
        with pytest.raises(LtmedError, match="brain.nii.gz.*volume"):
            read()


@pytest.mark.parametrize(
    ("name", "shape", "place", "colour"),
    [
        ("RG3_J2KI.dcm", (1760, 1760, 1), (880, 20), [255]),  # The unexposed margin is white.
        ("693_J2KR.dcm", (512, 512, 1), (0, 0), [0]),
        ("SC_rgb_jpeg_dcmtk.dcm", (100, 100, 3), (5, 50), [255, 0, 0]),
        ("SC_ybr_full_422_uncompressed.dcm", (100, 100, 3), (25, 50), [0, 255, 0]),
    ],
)
def test_real_dicom_files(name, shape, place, colour):
    pixels = ltmed.read_image(shared(f"data/odd_files/{name}"))
    assert pixels.shape == shape
    np.testing.assert_allclose(pixels[place], colour, atol=8)


def test_real_odd_files_load_together():
    shutil.copytree(shared("data/odd_files"), "scans/odd")
    found = ltmed.inspect("scans")
    assert len(found.data.table) == 15 and "examples_ybr_color.dcm (it has several frames" in repr(found)
    assert "'odd/16bit.MM.cropped.tif', 'odd/16bit.cropped.tif'" in repr(found)  # Big and little endian agree.
    assert (store.decode(found.data, 32).std((1, 2, 3)) > 5).all()


def write_photographs(root, count=12):
    exif, generator = Image.Exif(), np.random.default_rng(0)
    exif[0x0112] = 6
    for number in range(count):
        (folder := root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(generator.integers(0, 256, (6, 12, 3), np.uint8)).resize((1200, 600))
        picture.save(folder / f"{number}.jpg", exif=exif)
    return root


def test_large_jpegs_are_reduced_and_upright_in_training_and_prediction(tmp_path):
    data = ltmed.load_data(root := write_photographs(tmp_path / "scans"))
    first = root / data.table["image"][0]
    assert open_picture(first, 16).pixels.shape == (300, 150, 3) and open_picture(first, 400).pixels.shape[0] == 600
    stored = store.decode(data, 16)
    np.testing.assert_allclose(stored[0], to_square(ltmed.read_image(first), 16, 3), atol=3)
    assert not stored[:, :, :4].any() and stored[:, 0, 4:12].any()
    model = ltmed.fit(data, **TINY)
    assert np.array_equal(model.predict(first)[["a", "b"]], model.predict(stored[0])[["a", "b"]])
    assert ltmed.load_data(root, size=512).fingerprint() == data.fingerprint()


def test_a_reduced_jpeg_is_matched_with_its_lossless_copy(tmp_path):
    root = write_photographs(tmp_path / "scans")
    Image.fromarray(ltmed.read_image(root / "a/0.jpg")).save(root / "a/copy.png", compress_level=0)
    groups = ltmed.load_data(root).table.set_index("image")["group"]
    assert groups["a/0.jpg"] == groups["a/copy.png"] and groups.nunique() == 12


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that get decoded."""
    names = []
    monkeypatch.setattr(
        cache, "open_measured", lambda path, side: names.append(Path(path).name) or open_measured(path, side)
    )
    return names


def test_only_a_changed_file_is_decoded_again(tmp_path, decoded):
    root = write_folder(tmp_path / "scans", {"a": 10, "b": 10})
    Image.new("RGB", (16, 16), "blue").save(changed := root / "a/0.bmp")
    first = store.decode(ltmed.load_data(root), 32)
    assert np.array_equal(store.decode(ltmed.load_data(root), 32), first) and len(decoded) == 21
    before = changed.stat()
    Image.new("RGB", (16, 16), "red").save(changed)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))  # Its size and its date are as before.
    assert store.decode(ltmed.load_data(root), 32)[0, 0, 0].tolist() == [255, 0, 0] and decoded[21:] == ["0.bmp"]


def test_examining_files_keeps_no_pixels(tmp_path):
    paths = [str(path) for path in write_folder(tmp_path / "scans", {"a": 3}).rglob("*.png")]
    for with_pixels, size in [(False, 0), (False, 0), (True, 16 * 16 * 3)]:  # Decoded, then twice from the cache.
        assert {len(found.pixels) for found in cache.decode_files(paths, 16, with_pixels=with_pixels)} == {size}


def test_the_cache_is_private_optional_and_tidy(tmp_path, monkeypatch, decoded):
    root = write_folder(tmp_path / "scans", {"a": 10, "b": 10})
    write_dicom(root / "a/Smith.dcm", RAMP, PatientID="MRN4711")
    monkeypatch.setenv("LTMED_CACHE", "cache")
    ltmed.load_data(root)
    (file,) = Path("cache").iterdir()
    assert not file.stat().st_mode & 0o077 and b"Smith" not in file.read_bytes() and b"4711" not in file.read_bytes()
    os.utime(file, (0, 0))
    ltmed.load_data(root, size=8)
    (newer,) = Path("cache").iterdir()
    newer.write_text("not a database")
    with pytest.raises(LtmedError, match="image cache.*Delete it"):
        ltmed.load_data(root, size=8)
    for setting in ("off", str(newer / "unwritable")):
        monkeypatch.setenv("LTMED_CACHE", setting)
        decoded.clear()
        assert len(ltmed.load_data(root).table) == len(decoded) == 21
    assert sorted(os.listdir()) == ["cache", "scans"]  # noqa: PTH208
