"""Captions as spreadsheets, pandas and download tools save them."""

import json
import os
import tarfile

import pytest
from saved_files import PICTURE, caption_set, captions_of, coco, lay_out
from saved_files import warnings_given as warnings_given

from mmcdet.utils.errors import UserError

PICTURES = {"images/a.jpg": PICTURE, "images/b.jpg": PICTURE}
WANTED = {"a.jpg": ["a kettle, hot", "José\u2019s tea"], "b.jpg": ["a whisk"]}
(HOT, TEA), (WHISK,) = WANTED.values()
PLAIN = f'image,caption\na.jpg,"{HOT}"\na.jpg,{TEA}\nb.jpg,{WHISK}\n'
UNICODE_TEXT = f'image\ttext\r\na.jpg\t"a kettle,\nhot"\r\na.jpg\t{TEA}\r\nb.jpg\t{WHISK}'
NUMBERED = [{"image": "a.jpg", "text_1": HOT, "text_2": TEA}, {"image": "b.jpg", "text": WHISK}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.csv", PLAIN.replace("\n", "\r\n").encode("cp1252")),
        ("c.csv", PLAIN.replace("\n", "\r").encode("mac_roman")),
        ("c.csv", "sep=,\n" + PLAIN),
        ("c.txt", UNICODE_TEXT.encode("utf-16")),
        ("c.tsv", f'text\timage\n"a\nkettle,\nhot"\ta.jpg\n{TEA}\ta.jpg\n{WHISK}\tb.jpg'),
        ("c.token", f"a.jpg#0\t{HOT}\na.jpg#1\t{TEA}\nb.jpg#0\t{WHISK}\n"),
        ("c.csv", f'image,fold,Caption 1,Caption 2\na.jpg,x,"{HOT}",{TEA}\nb.jpg,y,{WHISK},\n'),
        ("c.csv", f'title,image,caption\nx,a.jpg,"{[HOT, TEA]}"\ny,b.jpg,{[WHISK]}\n'),
        ("c.tsv", f"image\tcaptions\na.jpg\t['{HOT}' '{TEA}']\nb.jpg\t[\"{WHISK}\"]\n"),
        ("c.jsonl", "\n".join(map(json.dumps, NUMBERED))),
        ("images/metadata.csv", PLAIN),
    ],
)
def test_a_table_gives_the_clean_ones_captions(tmp_path, name, content):
    lay_out(tmp_path, PICTURES | {name: content})
    assert captions_of(tmp_path, name.partition("/")[0]) == WANTED


def test_quotes_and_brackets_that_belong_to_a_caption_stay(tmp_path):
    lay_out(tmp_path, PICTURES | {"c.tsv": 'a.jpg\t"best\nb.jpg\tnail of 6"\nb.jpg\t[sic] [2]'})
    wanted = {"a.jpg": ['"best'], "b.jpg": ['nail of 6"', "[sic] [2]"]}
    assert captions_of(tmp_path, "c.tsv") == wanted


def test_a_short_row_and_an_assumed_encoding_are_reported(tmp_path, warnings_given):
    rows = f"image|n|comment\na.jpg|0|{HOT}\nb.jpg|0 lost\na.jpg|1|{TEA}\nb.jpg|1|{WHISK}"
    lay_out(tmp_path, PICTURES | {"c.csv": rows.encode("cp1252")})
    for _ in ("built", "cached"):
        assert captions_of(tmp_path, "c.csv") == WANTED
        given = warnings_given()
        assert "left out: 3." in given and "windows-1252" in given


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", "image,fold,blurb\na.jpg,train,tea", "has the columns image, fold, blurb"),
        ("c.csv", "key,label\na.jpg,3", "has the columns key, label"),
        ("c.csv", "image,title,description\na.jpg,x,y", "description and title"),
        ("c.csv", "a.jpg,train,tea\nb.jpg,val,milk", "more than two columns"),
        ("c.csv", "image,caption\na.jpg,чайник".encode("cp1251"), "Save it as UTF-8"),
        ("c.xlsx", b"PK\3\4", "as CSV"),
        ("images/train/metadata.csv", PLAIN, "one split's folder"),
    ],
)
def test_no_column_is_guessed(tmp_path, name, content, message):
    lay_out(tmp_path, PICTURES | {name: content})
    with pytest.raises(UserError, match=message):
        captions_of(tmp_path, name.partition("/")[0])


@pytest.mark.parametrize("captions", ["cc.tsv", "c.csv", "images"])
def test_what_a_dead_link_leaves_counts_as_missing(tmp_path, captions):
    lay_out(tmp_path, {"images/1.jpg": PICTURE, "images/2.jpg": b"", "images/3.jpg": "<html>"})
    lay_out(tmp_path, {f"images/{n}.txt": "tea" for n in (1, 2, 3)})
    lay_out(tmp_path, {"cc.tsv": "tea\thttp://a.example/\n" * 3})
    lay_out(tmp_path, {"c.csv": "1.jpg,tea\n2.jpg,tea\n3.jpg,tea"})
    records = caption_set(tmp_path, captions).records
    assert [(record["file"], record["size"]) for record in records] == [("1.jpg", [100, 200])]
    assert records.header["left_out"]["missing"] == 2
    lay_out(tmp_path, {"images/2.jpg": PICTURE})  # fetched again, into the same file
    assert list(captions_of(tmp_path, captions)) == ["1.jpg", "2.jpg"]


def test_coco_captions_keep_their_sizes_and_lose_their_empty_pictures(tmp_path):
    lay_out(tmp_path, {"images/a.jpg": PICTURE, "images/b.jpg": b""})
    lay_out(tmp_path, {"c.json": coco("a.jpg", "b.jpg", "gone.jpg", caption="tea")})
    records = caption_set(tmp_path, "c.json").records
    assert [(record["file"], record["size"]) for record in records] == [("a.jpg", [100, 200])]
    assert records.header["left_out"] == {"missing": 2}


def test_a_shards_sizes_come_from_its_json(tmp_path):
    files = {"0.jpg": PICTURE, "0.txt": "tea", "0.json": {"height": 100, "width": 200}}
    files |= {"1.jpg": PICTURE, "1.txt": "tea", "1.json": "[]", "2.jpg": b"", "2.txt": "tea"}
    lay_out(tmp_path, files)
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        for name in files:
            archive.add(tmp_path / name, name)
    records = caption_set(tmp_path, "0.tar", ".").records
    assert [record.get("size") for record in records] == [[100, 200], None]


def test_an_edit_in_a_finished_img2dataset_folder_is_read(tmp_path):
    lay_out(tmp_path, {"00000/0.jpg": PICTURE, "00000/0.txt": "a cat"})
    lay_out(tmp_path, {"00000_stats.json": {"count": 1, "successes": 1}})
    os.utime(tmp_path / "00000/0.txt", (0, 0))
    assert captions_of(tmp_path, ".", ".") == {"00000/0.jpg": ["a cat"]}
    lay_out(tmp_path, {"00000/0.txt": "a dog"})
    assert captions_of(tmp_path, ".", ".") == {"00000/0.jpg": ["a dog"]}
