"""A model's file that is written to while it is in use."""

import os
import shutil

import graft as library
import pytest
import tiny_models


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama", tokenizer=True), tmp_path / "model")


def overwrite(file):
    with file.open("r+b") as opened:
        opened.seek(-4000, os.SEEK_END)
        opened.write(bytes(4000))


@pytest.mark.parametrize("change", [overwrite, lambda file: os.truncate(file, 100)])
def test_answers_and_scores_stop_and_name_the_file(model, tmp_path, change):
    rows = tiny_models.write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [5, 6, 7]}])
    opened = library.Model(model)
    opened.generate("Hello", max_tokens=2)
    change(model / "model.safetensors")
    with pytest.raises(library.Error, match=r"model\.safetensors was overwritten"):
        opened.generate("Hello", max_tokens=2)
    with pytest.raises(library.Error, match=r"model\.safetensors was overwritten"):
        opened.evaluate(rows)


def test_a_file_that_is_linked_protected_or_replaced_is_harmless(model, tmp_path):
    file = model / "model.safetensors"
    opened = library.Model(model)
    before = opened.generate("Hello", max_tokens=4)
    (tmp_path / "link").hardlink_to(file)
    file.chmod(0o400)
    (tmp_path / "new").write_bytes(b"another")
    (tmp_path / "new").replace(file)
    (tmp_path / "link").unlink()
    assert opened.generate("Hello", max_tokens=4) == before
