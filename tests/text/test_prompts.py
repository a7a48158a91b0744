import bz2
import gzip
import json
import lzma
import subprocess
import sys

import pytest

from specdec.errors import SpecdecError
from specdec.text import files, values
from specdec.text.chat import ChatOptions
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
    "wrapped": json.dumps({"about": {"data": [1]}, "data": ROWS}).encode(),
    "wrapped and indented": json.dumps({"version": 1, "data": ROWS}, indent=2).encode(),
    "wrapped, a row a line": ('{"data": [\n' + ",\n".join(LINES) + "\n]}").encode(),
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
        ("3", "must be text, a chat, ids or an object"),
        ('{"question": "?"}', "none of the keys"),
        ('{"prompt": 3}', "must be text"),
        ('{"prompt": " "}', "prompt is empty"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        ('{"turns": []}', "at least one text"),
        ('{"messages": []}', "chat is empty"),
        ('{"messages": [{"role": "system", "content": "x"}]}', "no user message"),
        ('{"messages": [{"role": "user"}]}', "'content' of message 1"),
        ('{"token_ids": [1, true]}', "whole numbers"),
        ('{"token_ids": [-1]}', "whole numbers"),
        ('{"token_ids": [1, 2], "attention_mask": [1]}', "each of the 2 ids"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "type 'image'"),
        ('{"prompt": "a", "tools": "search"}', "tools: not valid JSON"),
        ('{"prompt": "a", "chat_template_kwargs": {"chat_template": ""}}', "cannot set"),
        ('{"instruction": "a", "history": ["b"]}', "pairs"),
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
        (b'{"data": [\n"a",\n"b" "c"]}', "line 3: not valid JSON"),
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
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(SpecdecError, match="limit of 1024 MiB"):
        read_prompts(path)
    with pytest.raises(SpecdecError, match="line 1: the row is longer"):
        read_prompts(saved(json.dumps({"prompt": "x" * values.MAX_ROW_CHARACTERS})))


def test_an_archive_is_held_to_the_limit_once_unpacked(saved, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(SpecdecError, match="limit of 1 MiB"):
        read_prompts(saved(gzip.compress(b" " * (2 << 20)), "rows.jsonl.gz"))


def test_training_rows_go_on_past_a_bad_one(saved):
    text, bad, ids = read_rows(
        saved('{"text": "a"}\n{\n{"input_ids": [4, 5], "loss_mask": [0, 1]}')
    )
    assert (text.content, text.verbatim) == ("a", True)
    assert isinstance(bad, BadRow)
    assert (bad.line, ids.content, ids.mask) == (2, [4, 5], [False, True])


def test_transformers_rows_lose_their_padding_and_keep_their_labels(saved):
    row = {"input_ids": [0, 4, 5, 6], "attention_mask": [0, 1, 1, 1], "labels": [-100, -100, 5, 6]}
    masked, classed = read_rows(saved(json.dumps([row, {"input_ids": [4, 5], "labels": 1}])))
    assert (masked.content, masked.mask, classed.mask) == ([4, 5, 6], [False, True, True], None)


def test_a_chat_keeps_its_tool_calls_and_no_empty_key(saved):
    calls = [{"function": {"name": "f"}}]
    chat = [
        CHAT[1] | {"tool_calls": [], "name": None},
        {"role": "model", "content": None, "tool_calls": calls},
    ]
    (row,) = read_prompts(saved(json.dumps({"messages": chat})))
    assert row.content == [CHAT[1], {"role": "assistant", "content": "", "tool_calls": calls}]


def test_a_text_file_is_one_document_unless_it_holds_json(saved):
    (row,) = read_rows(saved("[1] One.\r\n\r\nTwo.", "book.txt"))
    assert (row.content, row.verbatim) == ("[1] One.\n\nTwo.", True)
    assert len(read_prompts(saved(CLEAN, "notepad.txt"))) == len(ROWS)


@pytest.mark.parametrize("start", ["{{ name }} is a variable.", '{"a": 1} is JSON.', "[{x}]"])
def test_text_that_only_starts_like_json_is_text(saved, start):
    path = saved(f"{start}\nMore.", "book.txt")
    assert [row.content for row in read_rows(path)] == [f"{start}\nMore."]
    assert [row.content for row in read_prompts(path)] == [start, "More."]


PAIR = ['Say "hi", twice; then go', "Café?"]
QUOTED = '"Say ""hi"", twice; then go"'
TWO = "".join(json.dumps({"prompt": words}) + "\n" for words in PAIR).encode()
FILES = {
    "strings.json": json.dumps(PAIR),
    "strings.jsonl": "\n".join(map(json.dumps, PAIR)),
    "strings.txt": json.dumps(PAIR, indent=1),
    "wrapped.json": json.dumps({"prompts": PAIR}),
    "text.jsonl": "\n".join(json.dumps({"text": words}) for words in PAIR),
    "lines.TXT": f"\ufeff{PAIR[0]} \r\n  \r\n{PAIR[1]}",
    "lines.txt.gz": gzip.compress("\n".join(PAIR).encode()),
    "rows.jsonl.gz": gzip.compress(TWO),
    "rows.jsonl.bz2": bz2.compress(TWO),
    "rows.jsonl.xz": lzma.compress(TWO),
    "commas.csv": f"id, Prompt \n1, {QUOTED}\n\n2,Café?\n,\n",
    "semicolons.csv": f"\ufeffprompt;id;\r\n{QUOTED};1;\r\nCafé?;2;\r\n",
    "titled.csv": f'sep=;\nMy prompts, 2024\n\n"id";"prompt"\n1;{QUOTED}\n2;Café?',
    "one column.csv": f"prompt\n{PAIR[0]}\nCafé?",
    "tabs.tsv": f"id\ttext\n1\t{PAIR[0]}\n2\tCafé?".encode("utf-16"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_prompts(saved, name):
    assert [row.content for row in read_prompts(saved(FILES[name], name))] == PAIR


@pytest.mark.parametrize("join", ["\n".join, lambda rows: f"[{','.join(rows)}]"])
def test_a_row_may_be_a_bare_chat_or_bare_ids(saved, join):
    path = saved(join([json.dumps(CHAT), "[4, 5]"]))
    assert [row.content for row in read_prompts(path)] == [CHAT, [4, 5]]


def test_parquet_and_csv_hold_chats_and_ids(saved, tmp_path):
    import pyarrow.parquet

    tools = [{"name": "f", "about": "x"}, {"name": "g"}]
    table = {"messages": [CHAT, None], "input_ids": [None, [4, 5]], "tools": [tools, None]}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "rows.parquet")
    chat, schemas = (json.dumps(x).replace('"', '""') for x in (CHAT, tools))
    text = f'messages,input_ids,tools\n"{chat}",,"{schemas}"\n,"[4, 5]",'
    for path in (tmp_path / "rows.parquet", saved(text, "rows.csv")):
        rows = [(row.content, row.options.tools) for row in read_prompts(path)]
        assert rows == [(CHAT, tools), ([4, 5], None)]
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a", ""]}), tmp_path / "rows.parquet")
    with pytest.raises(SpecdecError, match="row 2: prompt is empty"):
        read_prompts(tmp_path / "rows.parquet")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", "id,question\n1,a", "needs a header that names one of the columns"),
        ("a.csv", "prompt,prompt\na,b", "two columns"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,one, two', "line 4: the row has 3 cells for 2"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', "line 2: not valid CSV"),
        ("a.parquet", "prompt", "as Parquet"),
        ("a.jsonl.gz", gzip.compress(TWO)[:-9], "cannot read"),
        ("a.jsonl.gz", TWO, "cannot read"),
        ("a.txt", '{"prompt": "cut\n{"prompt": "b"}', "line 1: not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_or_archive_is_refused(saved, name, data, cause):
    with pytest.raises(SpecdecError, match=cause):
        read_prompts(saved(data, name))


def test_a_cell_keeps_the_space_that_it_starts_with(saved):
    (row,) = read_rows(saved("prompt,completion\nthe river, runs", "a.csv"))
    assert row.answer == [{"role": "assistant", "content": " runs"}]


def test_an_alpaca_row_is_its_instruction_and_input(saved):
    row = {"instruction": "Add.", "input": "1 2", "output": "3", "system": "Be brief."}
    rows = [row, row | {"input": "", "history": [["a", "b"]]}, row | {"text": "All of it: 3"}]
    plain, later, with_text = read_prompts(saved(json.dumps(rows)))
    assert plain.content == with_text.content == "Add.\n\n1 2"
    assert plain.options == ChatOptions(system="Be brief.")
    assert [tuple(message.values()) for message in later.content] == [
        ("user", "a"),
        ("assistant", "b"),
        ("user", "Add."),
    ]


@pytest.mark.parametrize(
    "marks",
    [
        {"loss_mask": [0, 0, 1, 1]},
        {"completion_mask": [0, 0, 1, 1]},
        {"assistant_masks": [0, 0, 1, 1]},
        {"completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 0, 1, 1], "labels": [4, 5, 6, 7]},
        {"labels": [-100, -100, 6, 7]},
        {"labels": [-100, 6, 7]},
        {"labels": [-100, 6, 7, -100]},
    ],
    ids=json.dumps,
)
def test_every_way_of_marking_an_answer_gives_one_mask(saved, marks):
    (row,) = read_rows(saved(json.dumps({"input_ids": [4, 5, 6, 7]} | marks)))
    assert row.mask == [False, False, True, True]


@pytest.mark.parametrize(
    "marks", [{"labels": [6, 7]}, {"labels": [0, 0, 1, 1]}, {"completion_mask": [1]}]
)
def test_marks_that_do_not_fit_are_reported_where_they_matter(saved, marks):
    path = saved(json.dumps({"input_ids": [4, 5, 6, 7]} | marks))
    (row,) = read_rows(path)
    assert f"{min(marks)} must hold" in row.reason
    assert read_prompts(path)[0].content == [4, 5, 6, 7]


def test_libraries_of_formats_are_imported_only_when_a_file_needs_them():
    program = """
import sys, specdec.cli
assert not {"orbax", "pyarrow", "tokenizers", "transformers"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
