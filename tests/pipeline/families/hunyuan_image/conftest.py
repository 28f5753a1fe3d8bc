import pytest

from harness.full_size import Bench
from harness.hunyuan_checkpoint import make_checkpoint


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {
        kind: make_checkpoint(tmp_path_factory.mktemp(kind), distilled=kind == "distil")
        for kind in ("instruct", "distil")
    }


@pytest.fixture(scope="session")
def hunyuan(folders):
    return Bench(folders["instruct"], device="cpu")
