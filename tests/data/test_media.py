"""Pictures and videos as cameras save them."""

import itertools
import struct
from fractions import Fraction

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from mmcdet.data.files.images import TURNS, UnreadableImage, read_image, upright_rgb, upright_size
from mmcdet.inference.inputs import expand, pictures_of

GREY = np.kron(np.array([[0, 60, 120], [180, 255, 30]]), np.ones((32, 32))).astype(np.uint8)
PLAIN = Image.fromarray(GREY).convert("RGB")


def assert_looks_plain(picture, within=3):
    assert picture.size == PLAIN.size and picture.mode == "RGB"
    assert np.abs(np.asarray(picture, float) - np.asarray(PLAIN)).mean() <= within


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_every_format_is_upright_in_size_and_in_pixels(tmp_path, suffix, orientation):
    stored = PLAIN.transpose(TURNS[{6: 8, 8: 6}.get(orientation, orientation)])
    tags = Image.Exif()
    tags[0x0112] = orientation
    if suffix == "heic":
        pillow_heif.from_pillow(stored).save(tmp_path / "a.heic", exif=tags.tobytes())
    else:
        stored.save(tmp_path / f"a.{suffix}", exif=tags)
    (file,) = expand(tmp_path)
    assert upright_size(file) == [64, 96]
    assert_looks_plain(upright_rgb(read_image(file, "")))  # a second pass turns nothing


@pytest.mark.parametrize(
    ("tag", "kind", "count", "value"),
    [(0x011A, 2, 3, b"72\0\0"), (0x0128, 2, 3, b"in\0\0"), (0x0128, 4, 1, b"\xff" * 4)],
)
def test_a_malformed_tag_does_not_hide_the_orientation(tmp_path, tag, kind, count, value):
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI", tag, kind, count) + value
    tags = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    PLAIN.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=tags, dpi=(72, 72))
    assert_looks_plain(read_image(tmp_path / "a.jpg", ""))


@pytest.mark.parametrize("tags", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08"])
def test_tags_that_cannot_be_parsed_are_ignored(tmp_path, tags):
    PLAIN.save(tmp_path / "a.png", exif=tags)
    assert upright_size(tmp_path / "a.png") == [64, 96]
    assert_looks_plain(read_image(tmp_path / "a.png", ""), 0)


@pytest.mark.parametrize(
    "values",
    [
        GREY.astype(np.uint16),
        GREY.astype(np.uint16) * 4,
        GREY.astype(np.uint16) * 16,
        GREY.astype(np.uint16) + 7000,
        GREY.astype(np.int32) * 1000 - 5000,
        GREY.astype(np.float32) / 255,
        np.where(GREY, GREY / 10 + 280, 280).astype(np.float32),
        np.where(GREY, GREY / 255, np.nan).astype(np.float32),
    ],
)
def test_deep_grey_is_scaled_by_the_range_in_use(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert_looks_plain(read_image(tmp_path / "a.tif", ""), 1)


def test_transparent_pictures_lie_on_white(tmp_path):
    ink = Image.fromarray(np.dstack([np.zeros_like(GREY), 255 - GREY]))
    ink.save(tmp_path / "grey.png")
    ink.convert("RGBA").save(tmp_path / "colour.webp", lossless=True)
    keyed = Image.fromarray(np.where(GREY == 255, 1, GREY).astype(np.uint8)).convert("P")
    keyed.save(tmp_path / "palette.png", transparency=1)
    Image.fromarray(np.dstack([GREY] * 3 + [GREY * 0])).save(tmp_path / "unused.png")
    for file in tmp_path.iterdir():
        assert_looks_plain(read_image(file, ""), 0)


@pytest.mark.parametrize("suffix", ["avif", "heic"])
def test_a_cut_picture_is_named(tmp_path, suffix):
    file = tmp_path / f"a.{suffix}"
    (pillow_heif.from_pillow(PLAIN) if suffix == "heic" else PLAIN).save(file)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(UnreadableImage, match="this one cannot be read"):
        read_image(file, "this one")


def film(path, picture, codec="h264", container=None, pixel_width=1, shown=None):
    with av.open(str(path), "w", container) as video:
        stream = video.add_stream(codec, Fraction(25))
        stream.width, stream.height = picture.size
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_width)
        if shown:
            stream.set_display_rotation(shown[0], hflip=shown[1])
        for number in range(12):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = 50 * (container == "mpegts") + number, Fraction(1, 25)
            video.mux(stream.encode(frame))
        video.mux(stream.encode(None))


@pytest.mark.parametrize(
    ("name", "codec", "container"),
    [
        ("00001.MTS", "h264", "mpegts"),
        ("a.m2ts", "h264", "mpegts"),
        ("MOV001.MOD", "mpeg2video", "vob"),
        ("a.3gp", "h264", None),
        ("a.wmv", "wmv2", None),
        ("a.flv", "flv", None),
    ],
)
def test_a_camcorders_file_is_found_and_starts_at_zero(tmp_path, name, codec, container):
    film(tmp_path / name, PLAIN, codec, container)
    (file,) = expand(tmp_path)
    origins, pictures = zip(*pictures_of(file), strict=True)
    assert [origin.seconds for origin in origins] == [number / 25 for number in range(12)]
    assert_looks_plain(pictures[0])


@pytest.mark.parametrize(
    ("degrees", "mirrored"), list(itertools.product([0, 90, 180, 270], [0, 1]))
)
def test_a_video_is_read_as_a_player_shows_it(tmp_path, degrees, mirrored):
    stored = PLAIN.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else PLAIN
    stored = stored.rotate(-degrees, expand=True)
    squeezed = stored.resize((stored.width // 2, stored.height))
    film(tmp_path / "a.mp4", squeezed, pixel_width=2, shown=(degrees, bool(mirrored)))
    origin, picture = next(pictures_of(tmp_path / "a.mp4"))
    assert_looks_plain(picture)
    assert origin.read() == picture
