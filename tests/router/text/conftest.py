import shutil

import pytest

from pd.checkpoint.files import ModelFiles
from pd.config.settings import RoutingSettings
from router.text.model import ModelTokenizer


@pytest.fixture
def with_template(tiny, tmp_path, cache):
    def load(source):
        shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
        (tmp_path / "chat_template.jinja").write_text(source)
        return ModelTokenizer(ModelFiles(str(tmp_path), cache), RoutingSettings())

    return load
