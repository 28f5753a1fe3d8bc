"""The versions of Qwen-Image-Edit have the same shapes, and are told apart by their contents."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from harness.full_size import Bench, picture
from harness.single_files import comfy_transformer, folder_tensors
from inkmill.cli import wiring
from inkmill.infra.settings import Settings
from inkmill.pipeline.catalog import find_family, open_model
from inkmill.pipeline.errors import InputError, SetupError
from inkmill.pipeline.family import Limits
from tests.pipeline.families.qwen_image.test_family import plan

FILES = [picture(0, 64, 64)]


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def single(qwen_image_edit, tmp_path_factory):
    """The paths of the transformer as one file, with the mark of 2511 and without it."""
    folder = tmp_path_factory.mktemp("single")
    tensors = comfy_transformer(folder_tensors(qwen_image_edit / "transformer"))
    save_file(tensors, folder / "unmarked")
    save_file(tensors | {"model.diffusion_model.__index_timestep_zero__": torch.empty(0)}, folder / "marked")
    return {path.name: str(path) for path in folder.iterdir()}


def test_a_folders_files_and_not_its_name_say_how_many_references_it_takes(qwen_image_edit, tmp_path):
    def opened(source):
        return find_family("qwen-image-edit")(str(source), None, Limits(), None)

    folder = shutil.copytree(qwen_image_edit, tmp_path / "qwen-image-edit")
    assert len(plan(opened(folder), FILES * 3).input["images"]) == 3
    rewrite(folder / "model_index.json", _class_name="QwenImageEditPipeline")
    for undated in (folder.rename(tmp_path / "other"), "Qwen/Qwen-Image-Edit"):
        with pytest.raises(InputError, match="at most 1"):
            plan(opened(undated), FILES * 2)


def test_a_marked_file_runs_as_2511_and_an_unmarked_one_as_its_model(
    qwen_image_edit, editor, single, tmp_path
):
    older = shutil.copytree(qwen_image_edit, tmp_path / "2509")
    rewrite(older / "transformer/config.json", zero_cond_t=False)

    def draw(**options):
        return Bench(older, device="cpu", **options).draw(FILES)

    assert draw(transformer=single["marked"], model_named=False) == editor.draw(FILES)
    assert draw(transformer=single["unmarked"]) == draw() != editor.draw(FILES)


def test_a_file_that_does_not_say_its_version_needs_a_named_model(qwen_image_edit, checkpoint, single):
    options = wiring.engine_options(Settings(device="cpu", transformer=single["unmarked"]))
    named = wiring.engine_options(Settings(device="cpu", transformer=single["unmarked"], model="a/b"))
    for folder, choice in ((qwen_image_edit, "Edit-2509"), (checkpoint, "2.1-Turbo")):
        model = open_model(str(folder), None, Limits())
        with pytest.raises(SetupError, match=f"Add --model .*{choice}"):
            model.check_device(options)
        model.check_device(named)


def test_an_unmarked_file_is_refused_before_any_download(single, monkeypatch):
    monkeypatch.setattr("inkmill.pipeline.checkpoint.Checkpoint.locate", lambda *_: pytest.fail("downloaded"))
    settings = Settings(device="cpu", family="qwen-image-edit", transformer=single["unmarked"])
    with pytest.raises(SetupError, match=r"Add --model .*Edit-2509"):
        wiring.open_model(settings).check_device(wiring.engine_options(settings))
