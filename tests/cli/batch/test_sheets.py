"""Spreadsheets as people save them, read by `batch --check` against a running service."""

import json

import pytest

from tests.cli.calls import inkmill
from tests.pipeline.pictures.forms import SCENE, saved

ROWS = [
    {"prompt": 'a "red" circle, café; naïve', "width": 1024, "seed": 7, "true_cfg_scale": 2.5},
    {"prompt": "a blue square\non two lines", "width": 64},
]
CLEAN = (
    'prompt,width,seed,true_cfg_scale\n"a ""red"" circle, café; naïve",1024,7,2.5\n'
    '"a blue square\non two lines",64,,\n'
)


def separated(mark, text=CLEAN):
    return text.replace(", ", "\0").replace(",", mark).replace("\0", ", ")


EUROPEAN = separated(";").replace("2.5", "2,5").replace("1024", "1.024")
LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)
SHEETS = {
    "clean.csv": CLEAN.encode(),
    "semicolons and decimal commas.csv": EUROPEAN.encode(),
    "quoted decimal comma.csv": CLEAN.replace("2.5", '"2,5"').encode(),
    "tabs.tsv": separated("\t").encode(),
    "tabs under the wrong name.csv": separated("\t").encode(),
    "bars.csv": separated("|").encode(),
    "separator hint.csv": f"sep=;\n{EUROPEAN}".encode(),
    "BOM and CRLF.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac lines.csv": CLEAN.replace("\n", "\r").encode(),
    "Excel's Unicode text.txt": separated("\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark.csv": CLEAN.encode("utf-16-be"),
    "UTF-32.csv": CLEAN.encode("utf-32"),
    "DOS end mark.csv": f"{CLEAN}\x1a".encode(),
    "title.csv": f"Prompt;;;\nSpring campaign, 2nd draft\n;;;\n{EUROPEAN}".encode(),
    "headings.csv": CLEAN.replace("prompt,width,seed,true_cfg_", " PROMPT ,Width, Seed,True CFG ").encode(),
    "empty rows and columns.csv": ("\n,,,\n" + CLEAN.replace("2.5\n", "2.5,,\n\n , ,\n") + ",,,\n").encode(),
    "own columns.csv": CLEAN.replace("scale\n", "scale,SKU\n").replace("2.5", "2.5,A17").encode(),
    "whole numbers with decimals.csv": CLEAN.replace(",7,", ",7.0,").replace("1024", '"1,024.00"').encode(),
    "code fence.csv": f"```csv\n{CLEAN}```\n".encode(),
    "lines.jsonl": LINES.encode(),
    "lines from PowerShell.txt": LINES.replace("}\n", "}\r\n\r\n").encode("utf-16"),
    "array of requests.json": json.dumps([{"input": row} for row in ROWS], indent=2).encode(),
}


@pytest.fixture
def check(service, tmp_path):
    def run(name, data, *flags):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        outcome = inkmill(service, "batch", tmp_path / name, "--check", *flags)
        return [row["input"] for row in json.loads(outcome.out)] if outcome.code == 0 else outcome

    return run


@pytest.mark.parametrize("name", SHEETS)
def test_a_sheet_gives_the_same_rows_however_it_was_saved(check, name):
    assert check(name, SHEETS[name]) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        (
            "a.txt",
            'prompt, polite service\n\n"OPEN", in neon\n{0}\n',
            ["prompt, polite service", '"OPEN", in neon', "{0}"],
        ),
        ("a.csv", 'Prompt\nred, round; small\n"a ""b"", c"\n', ["red, round; small", 'a "b", c']),
        ("a.csv", 'prompt,seed\n"OPEN" on a sign,1\na 12" record,2\n', ['"OPEN" on a sign', 'a 12" record']),
    ],
)
def test_commas_and_quotes_in_a_prompt_stay_in_it(check, name, text, prompts):
    assert [row["prompt"] for row in check(name, text)] == prompts


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("un café; très chaud", "cp1252"),
        ("кот", "cp1251"),
        ("赤い丸と青い四角", "cp932"),
        ("빨간 원", "cp949"),
        ("红色的圆", "gb18030"),
        ("żółte koło", "cp1250"),
        ("κόκκινος κύκλος", "cp1253"),
        ("un café", "mac_roman"),
    ],
)
def test_a_code_page_is_refused_with_its_line_and_both_cures_until_it_is_named(check, text, encoding):
    sheet = f"prompt,seed\r\nplain,1\r\n{text},22\r\n".encode(encoding)
    refusal = check("a.csv", sheet)
    assert refusal.code == 2
    for words in ("Line 3 of a.csv", ",22'", "--encoding cp1252", '"CSV UTF-8"'):
        assert words in refusal.err
    assert check("a.csv", sheet, "--encoding", encoding)[1] == {"prompt": text, "seed": 22}


@pytest.mark.parametrize(
    ("data", "flags", "words"),
    [
        (b"\xef\xbb\xbfprompt\ra\rcaf\xe9\r", (), "Line 3 of a.csv is not Unicode text: 'caf\ufffd'"),
        ("prompt\nab".encode("utf-16")[:-1], (), "Line 2 of a.csv is not Unicode"),
        ("кот".encode("utf-16-le"), (), "Line 1 of a.csv holds a control character"),
        (b"prompt\n\x81\n", ("--encoding", "cp1252"), "Line 2 of a.csv is not cp1252"),
        (b"prompt\na\n", ("--encoding", "hex"), "which is unknown"),
    ],
)
def test_text_that_cannot_be_decoded_is_refused(check, data, flags, words):
    assert words in check("a.csv", data, *flags).err


def test_prompts_that_begin_like_a_picture_file_are_text(check):
    assert check("a.txt", "BMW près du lac\n") == [{"prompt": "BMW près du lac"}]


def test_flags_in_a_list_of_prompts_are_refused_unless_a_header_says_they_are_words(check):
    lines = "a kite -- red\na boat, small --steps 20\n"
    assert "Line 2 holds --steps" in check("a.txt", lines).err
    assert [row["prompt"] for row in check("a.txt", f"prompt\n{lines}")] == lines.splitlines()


@pytest.mark.parametrize(
    "cell",
    [
        "a.png",
        "in\\A 17.JPG",
        "a.heic | b.heic",
        "https://shop.example/a.webp?w=9",
        "https://shop.example/17",
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_column_of_pictures_that_nothing_reads_is_refused(check, name, cell):
    refusal = check(name, f"SKU,Photo,prompt\nA16,,red\nA17,{cell},blue\n")
    assert (refusal.code, "line 3" in refusal.err, "--column Photo=images" in refusal.err) == (2, True, True)


def test_each_cure_for_a_column_of_pictures_works(check, tmp_path):
    (tmp_path / "a.png").write_bytes(saved(SCENE))
    sheet = "SKU,Photo,prompt,Page\nA17,a.png,red,https://shop.example/17\n"
    edit = {"prompt": "red", "images": [str(tmp_path / "a.png")]}
    assert check("a.csv", sheet, "--column", "Photo=images") == [edit]
    assert check("a.csv", sheet, "--column", "Photo=image") == [edit]
    assert check("a.csv", sheet, "--column", "Photo=filename") == [{"prompt": "red", "output_format": "png"}]
    assert check("a.csv", sheet, "--column", "Photo=note") == [{"prompt": "red"}]


def test_a_column_of_the_users_own_is_not_taken_for_a_newer_field(check):
    assert check("a.csv", "prompt,shift,Strength\nred,night,high\n") == [{"prompt": "red"}]


def test_a_column_is_taken_for_a_field_when_the_user_says_so(check):
    sheet = "prompt,Lucky number\nred,7\n"
    assert check("a.csv", sheet) == [{"prompt": "red"}]
    assert check("a.csv", sheet, "--column", "lucky number=seed") == [{"prompt": "red", "seed": 7}]
    assert "no column has the heading" in check("a.csv", sheet, "--column", "luck=seed").err
    assert "but the fields are" in check("a.csv", sheet, "--column", "lucky number").err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prompt,seed\nred, round,7\n", "line 2: it has 3 cells, but the header has 2"),
        ("prompt,seed,\nred,7,8\n", "line 2: column 3 holds '8', but has no heading"),
        ('prompt,seed\n"red,1\nblue,2\n', "Line 2 has a double quote that is not closed"),
        ("prompt;seed\nred;1.000\n", "line 2: seed is '1.000', which could mean 1 or 1000"),
        ("prompt,seed\nred,1.23457E+11\n", "lost its last digits"),
        ("prompt,seed\n#REF!,1\n", "a formula's error"),
        ("prompt,seed\nred,1\nTotal,1\n", "line 3: it begins 'Total'"),
        ("prompt,seed\n,1\n", "line 2: it has no prompt"),
        ("prompt,widht\nred,64\n", "Did you mean width?"),
        ("prompt,seed,Seed\nred,1,2\n", "different values for seed"),
        ("prompt,filename\nred,../a.png\n", "plain name"),
        ("prompt,filename\nred,a.png\nblue,A.png\n", "line 3: line 2 has the file name"),
        ("prompt,image\nred,missing.png\n", "no such file"),
        ("red,1\nblue,2\n", 'no header with a "prompt" column'),
        ("prompt,seed\n", "has no rows"),
        ('{"prompt": "red"}\n{"prompt": }\n', "line 2 is not valid JSON"),
        ("PK\x03\x04", "is a workbook"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(check, text, words):
    outcome = check("a.csv", text)
    assert (outcome.code, words in outcome.err) == (2, True), outcome.err


def test_references_are_found_beside_the_sheet_and_flags_fill_empty_cells(check, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(saved(SCENE))
    rows = check(
        "a.csv", "prompt,Image 1,Image 2,steps\nred,in\\a.png | in/a.png,in/a.png,\nblue,,,3\n", "--steps", 5
    )
    assert rows == [
        {"prompt": "red", "images": [str(tmp_path / "in/a.png")] * 3, "num_inference_steps": 5},
        {"prompt": "blue", "num_inference_steps": 3},
    ]


def test_text_in_json_is_kept_to_the_space(check):
    row = {"prompt": "\nred ", "negative_prompt": " "}
    assert check("a.jsonl", json.dumps(row)) == [row]


def test_a_missing_sheet_and_a_file_for_a_folder_are_bad_input(service, tmp_path):
    missing = inkmill(service, "batch", tmp_path / "a.csv", "--check")
    assert (missing.code, "a.csv: No such file" in missing.err) == (2, True)
    misplaced = inkmill(service, "batch", __file__, "-o", __file__)
    assert (misplaced.code, "should be a folder" in misplaced.err) == (2, True)


@pytest.mark.parametrize(("name", "header"), [("a.csv", "prompt\n"), ("a.txt", "")])
def test_a_picture_in_a_line_that_would_be_one_prompt_is_refused(check, tmp_path, name, header):
    (tmp_path / "out.png").write_bytes(saved(SCENE))
    assert "names the file 'out.png'" in check(name, f"{header}make it blue,out.png\n").err
    assert check(name, f"{header}in, out, logo.png\n") == [{"prompt": "in, out, logo.png"}]


def test_a_column_of_pictures_without_extensions_is_refused(check, tmp_path):
    (tmp_path / "out.png").write_bytes(saved(SCENE))
    assert "--column Photo=images" in check("a.csv", "prompt,Photo\nred,out\n").err
    assert check("a.csv", "prompt,Photo\nred,later\n") == [{"prompt": "red"}]


def test_an_encoding_that_would_garble_the_text_is_refused(check):
    assert "a.txt is UTF-8" in check("a.txt", "un café", "--encoding", "cp1252").err
    assert check("a.txt", "un café", "--encoding", "utf8") == [{"prompt": "un café"}]
    japanese = "赤い猫".encode("iso2022_jp")
    assert "--encoding" in check("a.txt", japanese).err
    assert check("a.txt", japanese, "--encoding", "iso2022_jp") == [{"prompt": "赤い猫"}]


def test_guidance_scale_is_a_flag_for_true_cfg_scale(check):
    assert check("a.txt", "red", "--guidance-scale", "4") == [{"prompt": "red", "true_cfg_scale": 4}]
