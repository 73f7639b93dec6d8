import json
import struct
import time
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from snugpack import SnugpackError
from snugpack.diffusion.images.folder import Rules, read_folder
from snugpack.vision import pixels
from snugpack.vision.allowance import Allowance
from snugpack.vision.pixels import frame

RULES = Rules(snap=8, least_side=8)


def noise(width=32, height=16, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def only(folder, rules=RULES):
    (photo,) = read_folder(folder, rules)
    return np.asarray(photo.render())


def captions(folder, column=None):
    return {photo.path.name: photo.caption for photo in read_folder(folder, RULES, column)}


@pytest.mark.parametrize("name", ["a.png", "A.PNG", "a.v1.2.png", "a.webp", "a.bmp", "a.TIFF", "deep/er/a.png"])
def test_an_image_on_the_grid_passes_unchanged(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    noise().save(tmp_path / name, lossless=True)
    assert np.array_equal(only(tmp_path, Rules(snap=8, max_pixels=32 * 16)), noise())


def test_sides_are_cropped_about_the_centre(tmp_path):
    noise(38, 20).save(tmp_path / "a.png")
    assert np.array_equal(only(tmp_path), np.asarray(noise(38, 20))[2:18, 3:35])


def test_a_large_image_is_scaled_without_stretching(tmp_path):
    rows, columns = np.indices((300, 500))
    Image.fromarray((rows - 150) ** 2 + (columns - 250) ** 2 < 100**2).save(tmp_path / "a.png")
    disc = only(tmp_path, Rules(snap=16, max_pixels=100 * 100))[..., 0] > 127
    assert disc.shape == (64, 128)
    assert abs(int(disc.any(0).sum()) - int(disc.any(1).sum())) <= 1


def test_frames_never_enlarge_stretch_or_pass_the_limit():
    rng = np.random.default_rng(0)
    for width, height, snap, most in rng.integers([64, 64, 1, 5000], [3000, 3000, 65, 10**6], (3000, 4)).tolist():
        framed = frame((width, height), snap, most)
        (across, down), (kept_across, kept_down) = framed.scaled, framed.size
        assert kept_across <= across <= width and kept_down <= down <= height
        assert kept_across % snap == kept_down % snap == 0 and kept_across * kept_down <= most
        assert abs(across * height - down * width) <= max(width, height)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_comes_before_bucketing(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    noise().save(tmp_path / f"a.{suffix}", exif=exif)
    (photo,) = read_folder(tmp_path, RULES)
    assert photo.frame.size == ((16, 32) if orientation > 4 else (32, 16))
    with open(photo.path, "rb") as file:
        assert np.array_equal(photo.render(), ImageOps.exif_transpose(Image.open(file)))


@pytest.mark.parametrize(
    ("name", "mode", "value", "options", "expected"),
    [
        ("a.png", "RGBA", (200, 0, 0, 0), {}, (0, 0, 255)),
        ("a.png", "RGBA", (255, 0, 0, 51), {}, (51, 0, 204)),
        ("a.webp", "RGBA", (9, 9, 9, 0), {"lossless": True}, (0, 0, 255)),
        ("a.png", "LA", (90, 0), {}, (0, 0, 255)),
        ("a.png", "P", 0, {"transparency": 0}, (0, 0, 255)),
        ("a.gif", "P", 0, {"transparency": 0}, (0, 0, 255)),
        ("a.png", "RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, (0, 0, 255)),
        ("a.png", "I;16", 500, {"transparency": 500}, (0, 0, 255)),
        ("a.png", "L", 90, {}, (90, 90, 90)),
        ("a.png", "1", 1, {}, (255, 255, 255)),
        ("a.png", "I;16", 100 * 257, {}, (100, 100, 100)),
        ("a.png", "I;16", 200, {}, (1, 1, 1)),
        ("a.tif", "I;16B", 100 * 257, {}, (100, 100, 100)),
        ("a.jpg", "CMYK", (0, 255, 255, 0), {"quality": 100}, (255, 0, 0)),
        ("a.tif", "CMYK", (255, 0, 0, 0), {}, (0, 255, 255)),
    ],
)
def test_every_mode_becomes_the_colour_it_shows(tmp_path, name, mode, value, options, expected):
    Image.new(mode, (8, 8), value).save(tmp_path / name, **options)
    assert (only(tmp_path, Rules(snap=8, background=(0, 0, 255))) == expected).all()


def test_clutter_is_ignored_and_nothing_is_modified(tmp_path, caplog):
    noise().save(tmp_path / "a.png")
    for name in "._a.png", "._a.txt", ".DS_Store", "Thumbs.db", "__MACOSX/a.png", ".ipynb_checkpoints/a.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\5\x16\7")
    (tmp_path / "loop").symlink_to(tmp_path)
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.rglob("*") if path.is_file()}
    assert np.array_equal(only(tmp_path), noise())
    assert before == {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.rglob("*") if path.is_file()
    }
    assert not caplog.text


def png_claiming(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0")) + chunk(b"IEND", b"")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_all_bad_files_are_named_at_once(tmp_path):
    for name in "good.png", "cut.png", "cut.jpg", "cut.webp":
        noise(128, 128).save(tmp_path / name)
        if name.startswith("cut"):
            (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-900])
    noise(40, 7).save(tmp_path / "tiny.png")
    Image.new("F", (8, 8)).save(tmp_path / "float.tif")
    (tmp_path / "large.png").write_bytes(png_claiming(12_000, 12_000))
    (tmp_path / "larger.png").write_bytes(png_claiming(90_000, 90_000))
    (tmp_path / "empty.png").touch()
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "phone.HEIC").touch()
    (tmp_path / "link.png").symlink_to(tmp_path / "nowhere")
    with pytest.raises(SnugpackError) as caught:
        read_folder(tmp_path, RULES)
    lines = dict(
        line.strip().removeprefix(f"{tmp_path}/").split(" ", 1) for line in str(caught.value).splitlines()[1:-1]
    )
    causes = {"cut.png": "truncated", "cut.jpg": "truncated", "cut.webp": "truncated", "tiny.png": "40x7"}
    causes |= {
        "large.png": "120 megapixels",
        "larger.png": "120 megapixels",
        "empty.png": "empty",
        "float.tif": "32-bit",
    }
    causes |= {"page.jpg": "not the image", "phone.HEIC": "convert it", "link.png": "broken link"}
    assert lines.keys() == causes.keys()
    assert all(cause in lines[name] for name, cause in causes.items()), lines


def test_a_file_that_changes_after_the_check_is_noticed(tmp_path):
    noise().save(tmp_path / "a.png")
    (photo,) = read_folder(tmp_path, RULES)
    noise(seed=1).save(tmp_path / "a.png")
    with pytest.raises(SnugpackError, match=r"a\.png has changed"):
        photo.render()


def test_renaming_files_leaves_their_order_alone(tmp_path):
    for seed in range(5):
        noise(seed=seed).save(tmp_path / f"{seed}.png")
    before = [photo.digest for photo in read_folder(tmp_path, RULES)]
    for seed in range(5):
        (tmp_path / f"{seed}.png").rename(tmp_path / f"new-{9 - seed}.png")
    assert [photo.digest for photo in read_folder(tmp_path, RULES)] == before


def test_captions_are_found_beside_their_images(tmp_path):
    files = {
        "a.png": ("a.txt", "\ufeffa cat,\r\n  asleep\r\n", "a cat, asleep"),
        "a.v2.png": ("a.v2.txt", "second", "second"),
        "B.JPG": ("b.CAPTION", "un café", "un café"),
        "c.png": ("c.png.txt", "whole name", "whole name"),
        unicodedata.normalize("NFD", "é.png"): ("é.txt", "accent", "accent"),
        "empty.png": ("empty.txt", "\n", None),
    }
    for image, (name, text, _) in files.items():
        noise().save(tmp_path / image)
        (tmp_path / name).write_bytes(text.encode())
    assert captions(tmp_path) == {image: expected for image, (_, _, expected) in files.items()}


def test_metadata_names_images_below_it_and_comes_first(tmp_path, monkeypatch, caplog):
    (tmp_path / "sub").mkdir()
    for name in "a.png", "sub/b.png", "c.png":
        noise().save(tmp_path / name)
    (tmp_path / "a.txt").write_text("beside")
    rows = [
        {"file_name": "./a.png", "text": "one", "tags": "1"},
        {"File_Name": "sub\\b.png", "Caption": "two", "tags": "2"},
    ]
    (tmp_path / "metadata.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8")
    assert captions(tmp_path) == {"a.png": "one", "b.png": "two", "c.png": None}
    assert "several captions" in caplog.text
    monkeypatch.chdir(tmp_path / "sub")
    assert captions(type(tmp_path)(".."), "tags") == {"a.png": "1", "b.png": "2", "c.png": None}


def test_metadata_may_be_a_spreadsheet(tmp_path):
    noise().save(tmp_path / "a.png")
    (tmp_path / "Metadata.csv").write_text("File_Name;Caption\na.png;a cat, asleep\n")
    assert captions(tmp_path) == {"a.png": "a cat, asleep"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a cat".encode("utf-16"), r"a\.txt is not UTF-8"),
        ("a.txt", "a cat".encode("utf-16-le"), r"a\.txt is not UTF-8"),
        ("metadata.jsonl", b'\n{"file_name": "b.png", "text": ""}', "row 2: 'b.png' is not an image"),
        ("metadata.jsonl", b'{"file_name": "a.png", "text": "x"}\n' * 2, "rows 1 and 2"),
        ("metadata.jsonl", b'{"file_name": "a.png", "about": "x"}', "data.columns.text"),
        ("metadata.jsonl", b'{"file_name": "a.png", "text": ["x"]}', "one string"),
        ("metadata.jsonl", b'{"file_name": "a.png"', "metadata.jsonl, row 1"),
        ("metadata.jsonl", b'{"text": "x"}', "no column file_name"),
    ],
)
def test_a_bad_caption_file_is_named(tmp_path, name, content, message):
    noise().save(tmp_path / "a.png")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SnugpackError, match=message):
        read_folder(tmp_path, RULES)


def test_masks_thumbnails_and_caches_are_left_out_and_named(tmp_path, caplog):
    kept = ["a.jpg", "b.png", "b_mask.png", "gas-mask.png", "masks/venice.png"]
    strays = [
        "a-masklabel.png",
        "gone-condlabel.png",
        "A_Mask.png",
        "a.jpg.preview.png",
        ".trashed-a.jpg",
        "masks/b.png",
    ]
    (tmp_path / "masks").mkdir()
    for name in *kept, *strays:
        noise().save(tmp_path / name)
    for name in "b_mask.txt", "a.npz", "b_0032x0016_sdxl.npz", "a.xmp", "a.jpg~":
        (tmp_path / name).write_text("a mask")
    assert sorted(photo.path.relative_to(tmp_path).as_posix() for photo in read_folder(tmp_path, RULES)) == kept
    assert "6 image(s) look like masks" in caplog.text and "(2 .npz, 1 .jpg~, 1 .xmp)" in caplog.text


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16"])
def test_strips_give_the_pixels_of_the_whole(tmp_path, monkeypatch, mode):
    image = (
        Image.fromarray(np.asarray(noise())[..., 0].astype(np.uint16) * 255)
        if mode == "I;16"
        else noise().convert(mode)
    )
    image.save(tmp_path / "a.png", **{"P": {"transparency": image.getpixel((3, 9))}}.get(mode, {}))
    whole = only(tmp_path)
    monkeypatch.setattr(pixels, "_STRIP_PIXELS", 100)
    assert np.array_equal(only(tmp_path), whole)


@pytest.mark.parametrize(("allowed", "at_once"), [(100, 1), (1100, 2)])
def test_threads_hold_no_more_pixels_than_allowed(tmp_path, monkeypatch, allowed, at_once):
    for seed in range(8):
        noise(seed=seed).save(tmp_path / f"{seed}.png")
    held, seen = [], []

    def slowly(image, background):
        held.append(image)
        time.sleep(0.01)
        seen.append(len(held))
        return held.pop()

    monkeypatch.setattr("os.cpu_count", lambda: 8)
    monkeypatch.setattr(pixels, "DECODED_PIXELS", Allowance(allowed))
    monkeypatch.setattr(pixels, "_to_rgb", slowly)
    assert len(read_folder(tmp_path, RULES)) == 8 and max(seen) <= at_once
