"""Masks, backgrounds and adapters, however each route spells them."""

from datetime import datetime

import openai
import pytest

from tests.api.openai.test_images import QUICK, data_url, native, picture
from tests.pipeline.diffusion.runtime.test_masks import mask
from tests.pipeline.pictures.forms import SCENE, decoded, saved

PHOTO = saved(SCENE)
SIZE, BOX = SCENE.shape[1::-1], (0, 0, 19, 19)
WHITE, CLEAR = mask(SIZE, BOX), mask(SIZE, BOX, "RGBA", "black", (0, 0, 0, 0))


def test_every_spelling_of_a_mask_makes_the_same_edit(service, sdk):
    edit = {"prompt": "make it blue"}
    expected = native(service, **edit, images=[data_url(PHOTO)], mask=data_url(WHITE))
    assert (decoded(expected)[20:] == decoded(PHOTO)[20:]).all()
    assert picture(sdk.images.edit(image=PHOTO, mask=CLEAR, **edit, extra_body=QUICK).data[0]) == expected
    in_json = {"images": [{"image_url": data_url(PHOTO)}], "mask": {"image_url": data_url(CLEAR)}}
    for body in (
        {"json": QUICK | edit | in_json},
        {"data": QUICK | edit, "files": {"image": PHOTO, "mask_image": WHITE}},
    ):
        answer = service.http.post("/v1/images/edits", **body).json()
        assert (service.download(answer["job_id"]), answer["warnings"]) == (expected, [])


def test_a_background_is_passed_on_and_reported(service, sdk):
    answer = sdk.images.generate(prompt="a red star", background="transparent", extra_body=QUICK)
    assert (answer.background, answer.warnings) == ("transparent", [])
    assert picture(answer.data[0]) == native(service, prompt="a red star", background="transparent")
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.images.generate(prompt="a red star", background="transparent", output_format="jpeg")
    assert refusal.value.param == "background"


def test_a_list_of_adapters_survives_a_multipart_form(writer):
    loras = [{"name": "ink", "scale": 1}, {"name": "styles/chalk", "scale": 0.5}]
    with openai.OpenAI(base_url=f"{writer.url}/v1", api_key=writer.key) as sdk:
        answer = sdk.images.edit(image=PHOTO, prompt="a kite", extra_body={"loras": loras})
        with pytest.raises(openai.BadRequestError, match="cannot pair"):  # whose is the one scale?
            sdk.images.edit(image=PHOTO, prompt="a kite", extra_body={"loras": [{"name": "ink"}, loras[1]]})
    assert writer.get(answer.job_id)["input"]["loras"] == loras


@pytest.mark.parametrize("prompt", ["upload:0", ""])
def test_a_form_keeps_its_prompt_as_text_and_what_was_left_blank_means_the_default(service, prompt):
    blank = dict.fromkeys(("n", "size", "mask_image", "response_format", "stream"), "")
    files = {"image": PHOTO, "mask": ("", b"")}
    answer = service.http.post("/v1/images/edits", data=QUICK | blank | {"prompt": prompt}, files=files)
    job = service.get(answer.json()["job_id"])
    assert (job["input"]["prompt"], job["input"]["mask"], job["warnings"]) == (prompt, None, [])


def test_a_file_from_files_create_is_a_reference_in_an_edit_and_in_a_chat(service, sdk):
    file = sdk.files.create(file=("scene.png", PHOTO), purpose="vision")
    ours = datetime.fromisoformat(service.http.get(f"/v1/files/{file.id}").json()["created_at"])
    assert (
        file.created_at == sdk.files.retrieve(file.id).created_at == pytest.approx(ours.timestamp(), abs=1.1)
    )
    assert (file.object, file.filename, file.purpose, file.bytes) == (
        "file",
        "scene.png",
        "vision",
        len(PHOTO),
    )
    assert sdk.files.wait_for_processing(file.id).id == file.id
    expected = native(service, prompt="blue", images=[data_url(PHOTO)])
    edit = sdk.images.edit(images=[{"file_id": file.id}], prompt="blue", extra_body=QUICK)
    parts = [{"type": "file", "file": {"file_id": file.id}}, {"type": "text", "text": "blue"}]
    messages = [{"role": "user", "content": parts}]
    chat = sdk.chat.completions.create(model="sandbox", messages=messages, extra_body=QUICK)
    assert picture(edit.data[0]) == service.download(chat.job_id) == expected
    sdk.files.delete(file.id)
    with pytest.raises(openai.NotFoundError):
        sdk.files.retrieve(file.id)
    with pytest.raises(openai.BadRequestError, match="expires_after"):
        sdk.files.create(
            file=PHOTO, purpose="vision", expires_after={"anchor": "created_at", "seconds": 3600}
        )


def test_a_prompt_in_a_file_must_be_unicode(service):
    def post(encoding):
        files = {"image": PHOTO, "prompt": ("prompt.txt", "un café".encode(encoding))}
        return service.http.post("/v1/images/edits", data=QUICK, files=files).json()

    assert service.get(post("utf-16")["job_id"])["input"]["prompt"] == "un café"
    assert "Line 1 of prompt is not Unicode" in post("cp1252")["error"]["message"]
