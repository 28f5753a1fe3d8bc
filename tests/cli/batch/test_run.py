import csv
import json
import signal

import pytest

from harness.waiting import until
from tests.cli.calls import QUICK_FLAGS, inkmill
from tests.pipeline.pictures.forms import SCENE, saved


class Sheet:
    """A batch under a key of its own, so that its jobs can be counted."""

    def __init__(self, service, folder, **quota):
        self.service, self.key = service, service.create_key(**quota)
        self.path, self.out = folder / "sheet.csv", folder / "out"
        self.words = ("batch", str(self.path), "-o", str(self.out), *QUICK_FLAGS)

    def write(self, *rows):
        with self.path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)

    def run(self):
        return inkmill(self.service, *self.words, key=self.key)

    def jobs(self):
        with self.service.client(self.key) as http:
            return http.get("/v1/jobs").json()["data"][::-1]

    def manifest(self):
        return [json.loads(line) for line in (self.out / "manifest.jsonl").read_text().splitlines()]


@pytest.fixture
def sheet(service, tmp_path):
    return Sheet(service, tmp_path)


def test_each_row_becomes_a_low_priority_job_and_its_files(service, sheet):
    header = ("prompt", "n", "filename", "priority", "sku")
    sheet.write(header, ("A red star!", 2, "", "", "A17"), ("blue", "", "b.jpg", "High"), ("A red star!", 2))
    assert sheet.run().code == 0
    jobs, manifest = sheet.jobs(), sheet.manifest()
    assert [job["priority"] for job in jobs] == ["low", "high", "low"]
    assert [row["job_id"] for row in manifest] == [job["id"] for job in jobs]
    assert [row["files"] for row in manifest[:2]] == [
        ["0001-a-red-star.png", "0001-a-red-star-2.png"],
        ["b.jpg"],
    ]
    assert (manifest[0]["input"]["seed"], manifest[0]["notes"]) == (jobs[0]["input"]["seed"], {"sku": "A17"})
    assert (sheet.out / "0001-a-red-star-2.png").read_bytes() == service.download(jobs[0], 1)


def test_the_manifest_names_each_rows_model_even_from_a_record_that_has_none(sheet):
    def models():
        lines = (sheet.out / "manifest.csv").read_text("utf-8-sig").splitlines()
        return [row["model"] for row in csv.DictReader(lines)]

    sheet.write(("model", "prompt"), ("sandbox", "red"), ("", "blue"))
    assert (sheet.run().code, models()) == (0, ["sandbox", "sandbox"])
    record = sheet.out / ".inkmill-batch.jsonl"
    record.write_text(record.read_text().replace(', "model": "sandbox"', ""))  # as 0.1 wrote it
    assert (sheet.run().code, models(), len(sheet.jobs())) == (0, ["sandbox", ""], 2)


def test_a_second_output_never_takes_the_name_that_another_row_asks_for(sheet):
    sheet.write(("prompt", "n", "filename"), ("red", 2, "shoe"), ("blue", 1, "Shoe-2"))
    sheet.words += ("--parallel", "1")
    assert sheet.run().code == 0
    assert [row["files"] for row in sheet.manifest()] == [["shoe.png", "shoe-2_2.png"], ["Shoe-2.png"]]


def test_two_rows_on_one_line_cannot_share_a_file_name(sheet):
    sheet.path.write_text(json.dumps([{"prompt": colour, "filename": "shoe"} for colour in ("red", "blue")]))
    outcome = sheet.run()
    assert (outcome.code, "has the file name 'shoe' too" in outcome.err) == (2, True)


def test_one_bad_row_stops_all_and_every_fault_is_listed(sheet):
    (sheet.path.parent / "a.png").write_bytes(b"%PDF-1.7")
    sheet.write(("prompt", "steps", "image"), ("fine",), ("long", 999), ("fine",), ("edit", "", "a.png"))
    outcome = sheet.run()
    assert "line 3: input.num_inference_steps is 999" in outcome.err
    assert "line 5: input.images[0] is a PDF" in outcome.err
    assert (outcome.code, sheet.jobs()) == (2, [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill"])
def test_an_interrupted_batch_resumes_without_paying_twice(service, sheet, number):
    sheet.write(["prompt"], *([f"[slow] {index}"] for index in range(6)))
    command = service.run(*sheet.words, "--parallel", "2", url=service.url, api_key=sheet.key)
    until(lambda: len(sheet.jobs()) >= 3)
    command.signal(number)
    assert command.wait() in (130, -signal.SIGKILL)
    assert sheet.run().code == 0
    assert len(sheet.jobs()) == len(list(sheet.out.glob("*.png"))) == 6


def test_a_job_that_was_accepted_but_never_recorded_is_found_again(sheet):
    sheet.write(["prompt"], ["red"], ["red"])
    sheet.run()
    ledger = sheet.out / ".inkmill-batch.jsonl"
    ledger.write_text(ledger.read_text().strip().splitlines()[0] + '\n{"row": "cut sho')
    assert (sheet.run().code, len(sheet.jobs())) == (0, 2)


def test_running_again_pays_only_for_new_and_failed_rows(sheet):
    sheet.write(("prompt", "seed"), ("red", 1), ("[refuse]", 1))
    assert sheet.run().code == 1
    assert "NaN" in sheet.manifest()[1]["error"]
    picture = (sheet.out / "0001-red.png").read_bytes()
    (sheet.out / "0001-red.png").write_bytes(b"spoilt")
    sheet.write(("Seed", "Prompt"), (2, "red"), (1, "red"), (1, "[refuse]"))
    sheet.run()
    assert [job["input"]["prompt"] for job in sheet.jobs()] == ["red", "[refuse]"] * 2
    assert [row["files"] for row in sheet.manifest()] == [["0001-red_2.png"], ["0001-red.png"], []]
    assert (sheet.out / "0001-red.png").read_bytes() == picture


def test_a_result_never_overwrites_a_reference(sheet):
    sheet.out.mkdir()
    (sheet.out / "photo.png").write_bytes(saved(SCENE))
    sheet.write(("prompt", "image", "filename", "resolution"), ("blue", "out/photo.png", "photo.png", 64))
    assert (sheet.run().code, sheet.run().code, len(sheet.jobs())) == (0, 0, 1)
    assert sheet.manifest()[0]["files"] == ["photo_2.png"]
    assert (sheet.out / "photo.png").read_bytes() == saved(SCENE)


def test_an_output_that_the_store_has_lost_fails_only_its_row_and_is_then_made_again(writer, tmp_path):
    sheet = Sheet(writer, tmp_path)
    sheet.write(["prompt"], ["red"])
    sheet.run()
    (sheet.out / "0001-red.png").unlink()
    (writer.settings["store"] / sheet.jobs()[0]["output"][0]["key"]).unlink()
    sheet.write(["prompt"], ["red"], ["blue"])
    assert (sheet.run().code, [row["status"] for row in sheet.manifest()]) == (1, ["failed", "succeeded"])
    assert (sheet.run().code, len(sheet.jobs())) == (0, 3)


def test_a_quota_is_waited_out(service, tmp_path, monkeypatch):
    # A quota may outlast the client's own retries.
    monkeypatch.setattr("inkmill.cli.commands.batch.PATIENT_RETRY_SECONDS", 0)
    sheet = Sheet(service, tmp_path, max_waiting=1)
    sheet.write(("prompt", "steps"), *[("[slow]", 3)] * 5)
    outcome = sheet.run()
    assert (outcome.code, "Waiting:" in outcome.err, len(sheet.jobs())) == (0, True, 5)


def test_no_prompt_becomes_a_formula_under_any_separator(sheet):
    prompts = ["=1+1", "+1", "-1", "@SUM(A1)", "a;=1+1", "a\t=1", "a\n=1", 'a;"=1', "\uff1d1"]
    sheet.write(("prompt", "=note", "seed"), *((prompt, prompt, 2**62) for prompt in prompts))
    sheet.words += ("--steps", "1")
    sheet.run()
    lines = (sheet.out / "manifest.csv").read_text("utf-8-sig").splitlines(keepends=True)
    cells = [cell for mark in ",;\t" for row in csv.reader(lines, delimiter=mark) for cell in row]
    assert [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@\uff1d"))] == []
    assert f"'{2**62}" in "".join(cells)
    assert [row["input"]["prompt"] for row in sheet.manifest()] == prompts


def test_rows_join_one_group_and_carry_their_own_columns_where_they_fit(service, sheet):
    header = ("prompt", "sku", "group", "destination", "quality", "metadata")
    sheet.write(header, ("red", "A17", "toys", "Oslo", "good", '{"sku": 1}'), ("blue", "x" * 20_000))
    outcome = sheet.run()
    first, second = sheet.jobs()
    assert first["metadata"] == {"sku": 1, "group": "toys", "destination": "Oslo", "quality": "good"}
    assert (first["destination"], first["group"], second["metadata"]) == (None, second["group"], {})
    assert (outcome.code, "Line 3: its own columns go only to the manifest" in outcome.err) == (0, True)
    assert service.client(sheet.key).get(f"/v1/groups/{first['group']}").json()["ended"]


def test_rows_get_destinations_from_a_flag_and_from_a_column_that_is_named(sheet):
    sheet.write(("prompt", "filename", "path"), ("red", "v1.2.jpg"), ("blue", "", "A17/main.webp"))
    sheet.words += ("--destination", "shop/", "--column", "path=destination", "--group", "spring")
    assert sheet.run().code == 0
    placed = [(job["group"], job["destination"]) for job in sheet.jobs()]
    assert placed == [("spring", "shop/v1.2.jpg"), ("spring", "shop/A17/main.webp")]


def test_a_running_batch_is_canceled_from_elsewhere_and_can_then_be_resumed(service, sheet):
    sheet.write(["prompt", "steps"], *([f"[slow] {index}", 200] for index in range(4)))
    command = service.run(*sheet.words, "--parallel", "2", url=service.url, api_key=sheet.key)
    until(lambda: len(sheet.jobs()) == 2)
    assert "2 canceled" in inkmill(service, "batch", "-o", sheet.out, "--cancel", key=sheet.key).err
    assert (command.wait(), [job["status"] for job in sheet.jobs()]) == (1, ["canceled"] * 2)
    assert "2 of 4 rows were not submitted" in command.log
    sheet.write(["prompt"], ["red"])
    assert sheet.run().code == 0


def test_canceling_a_batch_leaves_a_named_group_open_and_its_other_jobs_alone(service, sheet):
    sheet.write(["prompt", "steps"], *([f"[slow] {index}", 200] for index in range(4)))
    sheet.words += ("--group", "spring")
    command = service.run(*sheet.words, "--parallel", "2", url=service.url, api_key=sheet.key)
    until(lambda: len(sheet.jobs()) == 2)
    with service.client(sheet.key) as http:
        other = service.submit(http=http, group="spring", prompt="[slow]", num_inference_steps=200)
        assert inkmill(service, "batch", "-o", sheet.out, "--cancel", key=sheet.key).code == 0
        assert (command.wait(), "2 of 4 rows were not submitted" in command.log) == (1, True)
        assert [job["status"] == "canceled" for job in sheet.jobs()] == [True, True, False]
        service.cancel(other)
    sheet.write(["prompt"], ["red"])
    assert (sheet.run().code, sheet.jobs()[-1]["group"]) == (0, "spring")


def test_a_run_without_the_named_group_leaves_it_open_and_can_still_cancel_its_jobs_there(service, sheet):
    sheet.write(["prompt", "steps"], ["[slow]", 200])
    first = service.run(*sheet.words, "--group", "spring", url=service.url, api_key=sheet.key)
    until(lambda: first.log and "submitted" in (sheet.out / ".inkmill-batch.jsonl").read_text())
    first.kill()
    sheet.write(["prompt", "steps"], ["[slow]", 200], ["[slow] too", 200])
    second = service.run(*sheet.words, url=service.url, api_key=sheet.key)
    until(lambda: len(sheet.jobs()) == 2)
    assert inkmill(service, "batch", "-o", sheet.out, "--cancel", key=sheet.key).code == 0
    assert (second.wait(), [job["status"] for job in sheet.jobs()]) == (1, ["canceled"] * 2)
    assert [job["group"] == "spring" for job in sheet.jobs()] == [True, False]
    with service.client(sheet.key) as http:
        assert not http.get("/v1/groups/spring").json()["closed"]


def test_a_monthly_cap_stops_a_batch_and_is_not_waited_out(service, tmp_path):
    sheet = Sheet(service, tmp_path, monthly_gpu_seconds=1e-6)
    sheet.write(["prompt"], ["red"], ["blue"])
    sheet.words += ("--parallel", "1")
    outcome = sheet.run()
    assert (outcome.code, "month" in outcome.err) == (1, True)
    assert [row["status"] for row in sheet.manifest()] == ["succeeded", "not submitted"]
