import base64
import json

import pytest

from snugpack import SnugpackError
from snugpack.data.chat.attachments import read_picture
from snugpack.data.examples import Plain
from snugpack.data.files.row import Row
from tests.data.readings import assistant, example, examples, reading, text, user

PNG = b"\x89PNG\r\n\x1a\n\0\0"
ENCODED = base64.b64encode(PNG).decode()
PLACE = {"type": "image"}


@pytest.fixture
def image(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.png").write_bytes(PNG)
    return lambda name: {"type": "image", "image": str(tmp_path / f"{name}.png")}


def asking(content, **columns):
    return {"messages": [user(content), assistant("A heron.")], **columns}


@pytest.mark.parametrize(
    "part",
    [
        *({"type": "image", key: "a.png"} for key in ("image", "path", "url")),
        {"type": "image_url", "image_url": {"url": "a.png"}},
        {"type": "image_url", "value": "a.png"},
        {"type": "input_image", "image_url": "a.png"},
        {"type": "image", "image": {"bytes": None, "path": "a.png"}, "text": None},
        {"image": "a.png"},
        {"fileData": {"mimeType": "image/png", "fileUri": "a.png"}},
    ],
)
def test_a_part_names_a_file_beside_the_data(tmp_path, caplog, image, part):
    assert example(tmp_path, asking([part, text("Who?")])).messages[0] == user([image("a"), text("Who?")])
    assert not caplog.text


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}},
        {"type": "image", "image": ENCODED},
        {"type": "image", "base64": ENCODED},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}},
        {"inline_data": {"mime_type": "image/png", "data": ENCODED}},
    ],
)
def test_a_part_holds_the_bytes(tmp_path, caplog, part):
    assert example(tmp_path, asking([part])).pictures == [PNG]
    assert not caplog.text


def test_bytes_come_before_a_path_and_the_datas_folder_before_the_working_one(tmp_path, monkeypatch, image):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.png").write_bytes(PNG)
    monkeypatch.chdir(tmp_path)
    row = Row({}, "data/rows.parquet", 1)
    assert read_picture(row, {"bytes": PNG, "path": "gone.png"}) == PNG
    assert read_picture(row, "a.png") == str(tmp_path / "data" / "a.png")
    assert read_picture(row, "b.png") == read_picture(row, (tmp_path / "b.png").as_uri()) == image("b")["image"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (asking("<image>x<image>", images=["a.png", "b.png"]), "axb"),
        (asking([PLACE, text("x"), PLACE], images='["a.png", "b.png"]'), "axb"),
        (asking([{**PLACE, "index": 1}, text("x"), {**PLACE, "index": 0}], images=["a.png", "b.png"]), "bxa"),
        (asking("x", images=["a.png", "b.png"]), "abx"),
        (asking("x<image>", image_path="a.png"), "xa"),
        ({"image": "a.png", "conversations": [{"from": "human", "value": "<image>x"}]}, "ax"),
        ({"messages": [user("x", images=["b.png"])]}, "bx"),
        ({"image": "a.png", "question": "x", "answer": "y"}, "ax"),
        ({"photo": "a.png", "question": "x", "answer": "y"}, "ax"),
        (asking("x", file_name="a.png"), "ax"),
        (asking("x", image_2="b.png", image_1="a.png", image_3=None), "abx"),
        ({"images": ["a.png"], "instruction": "x<image>", "input": "", "output": "y"}, "xa"),
    ],
)
def test_a_column_of_pictures_fills_their_places_in_order(tmp_path, caplog, image, row, expected):
    assert example(tmp_path, row).messages[0] == user([text(c) if c == "x" else image(c) for c in expected])
    assert not caplog.text


def test_a_row_without_pictures_stays_text(tmp_path):
    said = "What does the <image> tag do?"
    assert example(tmp_path, asking(said, images=[])).messages[0] == user(said)


def test_a_column_called_image_that_holds_no_picture_is_only_reported(tmp_path, caplog):
    assert example(tmp_path, {"prompt": "a", "completion": "b", "image": "python:3.11"}, chat=False) == Plain("a", "b")
    assert "not used: image" in caplog.text
    assert not example(tmp_path, asking("x", file_name="https://example.com/a.pdf", video_title="b")).pictures


def test_a_picture_needs_no_ending_to_its_name(tmp_path):
    (tmp_path / "0001").write_bytes(PNG)
    assert example(tmp_path, {"prompt": "a", "completion": "b", "image": "0001"}).pictures == [str(tmp_path / "0001")]


def test_a_model_of_text_says_that_it_takes_no_picture(tmp_path, image):
    row = {"question": "x", "answer": "y", "image": "a.png"}
    with pytest.raises(SnugpackError, match="row 1: the chat has a picture, and the model takes none"):
        reading(tmp_path, [row], template="{% for m in messages %}{{ '-' + m.content }}{% endfor %}").store()


def test_the_cache_watches_for_the_picture_of_a_skipped_row(tmp_path):
    rows = [asking("x"), asking("x", image="late.png")]
    folder = reading(tmp_path, rows, bad_rows="skip").store().folder
    assert json.loads((folder / "reading.json").read_text())["watched"][str(tmp_path / "late.png")] == "missing"


def test_each_side_of_a_pair_gets_its_pictures(tmp_path, image):
    rows = [asking("<image>x", images=["a.png"], rejected_response="An egret.", rejected_images=["b.png"])]
    ((chosen, rejected),) = examples(tmp_path, rows, pairs=True)
    assert (chosen.pictures, rejected.pictures) == ([image("a")["image"]], [image("b")["image"]])


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (asking("<image>x", images=["gone.png"]), "there is no image 'gone.png'"),
        (asking("<image>x", images=["a.png", "b.png"]), "1 image placeholders, but .* 2 pictures"),
        (asking([PLACE, PLACE], image="a.png"), "2 image placeholders, but .* 1 pictures"),
        (asking("<image>\nWho?"), "1 image placeholders, but .* 0 pictures"),
        (asking("x", image="https://example.com/a.png"), "not on this machine"),
        (asking("x", image="data:image/png;base64,@@"), "not valid base64"),
        (asking("<image>x", image=7), "must be a path"),
        ({"text": "A heron.", "image": "a.png"}, "the column image holds pictures"),
        ({"prompt": "<image>x", "completion": "y", "images": []}, "1 image placeholders, but .* 0 pictures"),
        (asking("x", image_path="gone.png"), "there is no image 'gone.png'"),
        (asking("x", audio_path="a.wav"), "audio_path holds audio or video"),
        (asking("x", speech={"array": [0.5]}), "speech holds audio or video"),
        (asking("<audio>x", audios=["a.wav"]), "stands for audio"),
        (asking("<video>x", video="a.mp4"), "stands for video"),
        (asking([{"type": "input_audio", "input_audio": {"data": "AA=="}}]), "holds audio"),
        (asking([{"fileData": {"mimeType": "video/mp4", "fileUri": "a.mp4"}}]), "holds video"),
    ],
)
def test_pictures_that_cannot_be_placed_and_other_media_stop_the_run(tmp_path, image, row, problem):
    with pytest.raises(SnugpackError, match=f"a.jsonl, row 1: .*{problem}"):
        example(tmp_path, row)
