import json

import pytest

from specdec.errors import SpecdecError
from specdec.text import prompts
from specdec.text.prompts import BadRow, read_prompts, read_rows

WORDS = "Café 東京 مرحبا 🙂 one\u2028line\x85still"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": WORDS}]
ROWS = [
    {"prompt": WORDS, "category": "qa", "extra": {"a": [1]}},
    {"messages": CHAT},
    {
        "conversations": [
            {"from": "system", "value": "Be brief."},
            {"from": "human", "value": WORDS},
        ]
    },
    {"turns": [WORDS, "And then?"], "category": 7},
    {"token_ids": [5, 0, 9]},
]
EXPECTED = [(WORDS, "qa"), (CHAT, None), (CHAT, None), (WORDS, "7"), ([5, 0, 9], None)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"
SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "joined files with boms": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + "\n\n\t\n".join(LINES)).encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no bom": CLEAN.encode("utf-16-be"),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
}


@pytest.fixture
def saved(tmp_path):
    def save(data, name="rows.jsonl"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return save


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_clean_result(saved, way):
    assert [(p.content, p.category) for p in read_prompts(saved(SAVED[way]))] == EXPECTED


def test_rows_know_their_lines(saved):
    assert [p.line for p in read_prompts(saved(f"\r\n{LINES[0]}\r\n\r\n{LINES[1]}"))] == [2, 4]
    assert [p.line for p in read_prompts(saved(f"[\n{LINES[0]},\n\n{LINES[1]}\n]"))] == [2, 4]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        ('"words"', "must be an object"),
        ('{"question": "?"}', "none of the keys"),
        ('{"prompt": 3}', "must be text"),
        ('{"prompt": " "}', "prompt is empty"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        ('{"turns": []}', "at least one text"),
        ('{"messages": []}', "chat is empty"),
        ('{"messages": [{"role": "system", "content": "x"}]}', "no user message"),
        ('{"messages": [{"role": "user"}]}', "content of message 1"),
        ('{"token_ids": [1, true]}', "whole numbers"),
        ('{"token_ids": [-1]}', "whole numbers"),
        ('{"token_ids": [1, 2], "loss_mask": [1]}', "each of the 2 ids"),
        ('{"text": "a document"}', "for training"),
        pytest.param('{"prompt": "x", "a": ' + "[" * 40 + "]" * 40 + "}", "32 levels", id="deep"),
        pytest.param('{"a": ' * 200_000, "32 levels", id="bottomless"),
        pytest.param('{"token_ids": [' + "9" * 5000 + "]}", "too long", id="long number"),
    ],
)
def test_a_bad_row_is_named_by_line_and_cause(saved, row, cause):
    with pytest.raises(SpecdecError, match=f"rows.jsonl, line 3: .*{cause}"):
        read_prompts(saved(f"{LINES[0]}\n\n{row}\n{LINES[1]}\n"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "holds no prompts"),
        (b"[]", "holds no prompts"),
        (b"[1, 2]\n[3]", "line 1: a row must be an object"),
        (b'[oops\n{"prompt": "a"}', "line 1: not valid JSON"),
        ('{"prompt": "a"}\n{"prompt": "caf\xe9"}'.encode("latin-1"), "line 2: not valid UTF-8"),
        (b'[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: not valid JSON"),
        (b'[\n{"prompt": "a"},\n', "line 2: .* no closing"),
        pytest.param(b"[" * 200_000 + b"]", "32 levels", id="bottomless"),
    ],
)
def test_a_bad_file_is_refused(saved, data, cause):
    with pytest.raises(SpecdecError, match=cause):
        read_prompts(saved(data))


def test_missing_and_oversized_files_are_refused(saved, tmp_path):
    with pytest.raises(SpecdecError, match="No such file"):
        read_prompts(tmp_path / "absent.jsonl")
    with (path := saved("")).open("wb") as file:
        file.truncate(prompts.MAX_FILE_BYTES + 1)
    with pytest.raises(SpecdecError, match="limit of 1024 MiB"):
        read_prompts(path)
    with pytest.raises(SpecdecError, match="line 1: the row is longer"):
        read_prompts(saved(json.dumps({"prompt": "x" * prompts.MAX_ROW_CHARACTERS})))


def test_training_rows_go_on_past_a_bad_one(saved):
    text, bad, ids = read_rows(
        saved('{"text": "a"}\n{\n{"input_ids": [4, 5], "loss_mask": [0, 1]}')
    )
    assert (text.content, text.verbatim) == ("a", True)
    assert isinstance(bad, BadRow)
    assert (bad.line, ids.content, ids.mask) == (2, [4, 5], [False, True])


def test_transformers_rows_lose_their_padding_and_keep_their_labels(saved):
    row = {"input_ids": [0, 4, 5, 6], "attention_mask": [0, 1, 1, 1], "labels": [-100, -100, 5, 6]}
    masked, classed = read_rows(saved(json.dumps([row, {"input_ids": [4, 5], "labels": [1]}])))
    assert (masked.content, masked.mask, classed.mask) == ([4, 5, 6], [False, True, True], None)


def test_a_chat_keeps_its_tool_calls_and_no_other_extra_key(saved):
    calls = [{"function": {"name": "f"}}]
    chat = [CHAT[1] | {"weight": 0}, {"role": "model", "content": None, "tool_calls": calls}]
    (row,) = read_prompts(saved(json.dumps({"messages": chat})))
    assert row.content == [CHAT[1], {"role": "assistant", "content": "", "tool_calls": calls}]


def test_a_text_file_is_one_document_unless_it_holds_json(saved):
    (row,) = read_rows(saved("[1] One.\r\n\r\nTwo.", "book.txt"))
    assert (row.content, row.verbatim) == ("[1] One.\n\nTwo.", True)
    assert len(read_prompts(saved(CLEAN, "notepad.txt"))) == len(ROWS)
