"""The encodings of text files."""

import pytest

from weightpress import WeightpressError
from weightpress.core.disk.documents import read_text

RECIPE = "keep: [блок]\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_read(tmp_path, encoding):
    (path := tmp_path / "recipe.yaml").write_bytes(RECIPE.encode(encoding))
    assert read_text(path) == RECIPE


def test_a_recipe_in_a_code_page_is_refused(tmp_path, model, refused):
    (path := tmp_path / "recipe.yaml").write_bytes(RECIPE.encode("cp1251"))
    with pytest.raises(WeightpressError, match="not UTF-8"):
        read_text(path)
    assert "recipe.yaml: it is not UTF-8 text" in refused("quantize", model, "--recipe", path)
