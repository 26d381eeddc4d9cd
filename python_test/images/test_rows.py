"""Rows with images as people save them, and what is refused."""

import base64
import io
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image

from easydel_like import UserError
from easydel_like.assembly.base import open_base
from easydel_like.assembly.tokenizer import tokenizer_for
from easydel_like.config import load_config
from easydel_like.data import prepare, preview
from easydel_like.data.images.files import content_of, decoded, file_of
from images.seeing import PLACEHOLDER, SQUARE, TALL, WIDE, assistant, picture, user, write_base
from support import write_rows

TEXT = [{"role": "user", "content": "What?"}, assistant("That.")]


def read(base, data, **keys):
    entry = {"path": data} if isinstance(data, str) else {"data": data}
    config = load_config(base_model=str(base), datasets=[entry], **keys)
    model = open_base(config).model
    tokenizer = tokenizer_for(config, model).tokenizer
    return prepare(config, tokenizer, model.vocab_size, is_multimodal=True), tokenizer


def examples_of(base, data, **keys):
    train = read(base, data, **keys)[0].train
    return [train.group(index).examples[0] for index in range(len(train))]


def saved(image, kind="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def seen(given):
    file = file_of(given, allows_urls=False)
    return np.asarray(decoded(file, content_of(file)))


def test_every_way_to_give_an_image_gives_the_same_example(base, tmp_path):
    import datasets

    path = str(tmp_path / "wide one.png")
    WIDE.save(path)
    encoded = base64.b64encode(saved(WIDE)).decode()
    address = f"data:image/png;base64,{encoded}"
    parts = [{"path": path}, {"base64": encoded}, {"url": address}, {"image": WIDE}]
    parts.append({"type": "image_url", "image_url": {"url": address}})
    question = {"type": "text", "text": "What?"}
    rows = [
        {"messages": [{"role": "user", "content": [{"type": "image"} | part, question]}, TEXT[1]]}
        for part in parts
    ]
    columns = [{"image": path}, {"images": [saved(WIDE)]}, {"Image": {"bytes": saved(WIDE)}}]
    rows += [{"messages": TEXT} | column for column in columns]
    rows.append({"prompt": "What?", "completion": "That.", "image": path})
    table = datasets.Dataset.from_list([{"messages": TEXT, "images": [WIDE]}])
    table.to_parquet(tmp_path / "rows.parquet")
    sources = [*([row] for row in rows), table, str(tmp_path / "rows.parquet")]

    first, *others = (example for data in sources for example in examples_of(base, data))
    assert len(others) == len(sources) - 1
    assert (first.input_ids == PLACEHOLDER).sum() == 10  # 40 × 16 pixels, 8 × 8 in a token
    for other in others:
        np.testing.assert_array_equal(other.input_ids, first.input_ids)
        np.testing.assert_array_equal(other.supervised, first.supervised)
        np.testing.assert_array_equal(other.images[0].tiles(), first.images[0].tiles())


def test_a_file_is_read_as_a_person_sees_it():
    tags = Image.Exif()
    tags[0x0112] = 6  # the camera was turned clockwise
    np.testing.assert_array_equal(seen(saved(WIDE, exif=tags)), np.rot90(np.asarray(WIDE), -1))
    assert seen(saved(Image.new("RGBA", (1, 1), (0, 0, 255, 51)))).tolist() == [[[204, 204, 255]]]
    assert seen(saved(Image.new("P", (1, 1)), transparency=0)).tolist() == [[[255, 255, 255]]]
    assert seen(saved(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF")).tolist() == [
        [[0, 255, 255]]
    ]
    scan = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert seen(saved(scan))[0, :, 0].tolist() == [0, 100, 255]


def bare_parts(count):
    return [{"role": "user", "content": [{"type": "image"}] * count}, TEXT[1]]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": TEXT, "image": "gone.png"}, r"gone\.png cannot be read"),
        ({"messages": TEXT, "image": "cut.png"}, r"cut\.png cannot be decoded"),
        ({"messages": TEXT, "image": "strip.png"}, r"strip\.png has 603×3 pixels"),
        ({"messages": TEXT, "image": "huge.png"}, "over the limit of 67,108,864 pixels"),
        ({"messages": TEXT, "image": "http://127.0.0.1:1/a.png"}, "allow_image_urls"),
        ({"messages": bare_parts(2), "image": "good.png"}, r"2 part\(s\).* 1 image"),
        ({"messages": [user("<|image_pad|>"), TEXT[1]]}, "0 images, but 1 of the mark"),
        ({"messages": [user("<|image_pad|>"), TEXT[1]], "image": "good.png"}, "1 image.* 2 of"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}, TEXT[1]]}, "video"),
        ({"messages": TEXT, "audio": "a.wav"}, "'audio'"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(base, tmp_path, monkeypatch, row, problem):
    monkeypatch.chdir(tmp_path)
    WIDE.save("good.png")
    picture(603, 3).save("strip.png")
    Image.new("1", (9000, 9000)).save("huge.png")
    (tmp_path / "cut.png").write_bytes(saved(WIDE)[:200])
    rows = write_rows("rows.jsonl", [{"messages": TEXT, "image": "good.png"}, row])
    with pytest.raises(UserError, match=r"rows\.jsonl, line 2") as refusal:
        read(base, rows)
    refusal.match(problem)


def test_an_address_is_fetched_once_if_that_is_allowed(base, tmp_path):
    WIDE.save(tmp_path / "a.png")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        row = {"messages": TEXT, "image": f"http://127.0.0.1:{server.server_port}/a.png"}
        [example] = examples_of(base, [row], allow_image_urls=True)
    assert example.images[0].tiles()[0].shape == (4, 10, 96)


def test_a_row_is_dropped_if_a_cut_would_lose_an_image(base):
    short = {"messages": [user(WIDE, "a"), assistant("b")]}
    long = {"messages": [*short["messages"], user(TALL), assistant("c")]}
    length = len(examples_of(base, [short])[0].input_ids) + 12
    data, _ = read(base, [short, long], sequence_len=length, excess_length_strategy="truncate")
    assert len(data.train) == 1
    assert "would lose an image" in data.counts.summary()


def test_a_changed_file_is_never_trained_on_in_silence(base, tmp_path):
    WIDE.save(tmp_path / "a.png")
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"messages": TEXT, "image": str(tmp_path / "a.png")}]
    )
    [example] = examples_of(base, rows, dataset_prepared_path=str(tmp_path / "cache"))
    SQUARE.save(tmp_path / "a.png")
    with pytest.raises(UserError, match=r"a\.png has changed"):
        example.images[0].tiles()
    [example] = examples_of(base, rows, dataset_prepared_path=str(tmp_path / "cache"))
    assert example.images[0].tiles()[0].shape == (6, 6, 96)


def test_a_preview_counts_the_placeholders_and_names_the_file(base, tmp_path):
    WIDE.save(tmp_path / "a.png")
    data, tokenizer = read(base, [{"messages": TEXT, "image": str(tmp_path / "a.png")}])
    assert preview(data.train.group(0).examples[0], tokenizer, colour=False) == (
        "<turn>user: <|vision_start|><|image_pad|>×10<|vision_end|>What?<done>"
        f"<turn>assistant: «That.<done>»\n[Image 1: {tmp_path / 'a.png'}]"
    )


def test_the_processors_settings_can_be_changed(base):
    rows = [{"messages": TEXT, "image": WIDE}]
    [example] = examples_of(base, rows, processor_kwargs={"max_pixels": 200})
    assert example.images[0].tokens == 2
    [example] = examples_of(base, rows, image_size=[24, 16])
    assert (example.images[0].tokens, example.images[0].columns) == (6, 3)
    with pytest.raises(UserError, match=r"processor_kwargs\.max_pixel .*max_pixels"):
        examples_of(base, rows, processor_kwargs={"max_pixel": 200})


def test_the_named_template_of_gemma_3_writes_images(tmp_path):
    base = write_base(tmp_path / "base", "gemma3")
    rows = [{"messages": [user(" Is ", WIDE, " wide? "), assistant("Yes")]}]
    data, tokenizer = read(base, rows, chat_template="gemma3")
    assert tokenizer.decode(data.train.group(0).examples[0].input_ids) == (
        f"<bos><start_of_turn>user\nIs\n\n<start_of_image>{'<image_soft_token>' * 9}"
        "<end_of_image>\n\nwide?<eos>\n<start_of_turn>model\nYes<eos>\n"
    )
    with pytest.raises(UserError, match="chat template"):
        read(base, rows, chat_template="chatml")
