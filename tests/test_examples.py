"""The scripts in examples/, run as their first lines say."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

EXAMPLES = Path(__file__).parent.parent / "examples"
LABELS = "6557998468606832"


@pytest.fixture
def example(capsys, monkeypatch):
    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_classify_images(example, tmp_path):
    assert "".join(line[-1] for line in example("classify_images.py").splitlines()) == LABELS
    six = np.load(EXAMPLES / "digits" / "digits.npz")["image"][0, 0]
    Image.fromarray(np.uint8(255 * six)).resize((32, 32), Image.Resampling.NEAREST).save(tmp_path / "a.png")
    (tmp_path / "labels").write_text("\n".join(f"class {n}" for n in range(10)))
    printed = example(
        "classify_images.py", "--labels", tmp_path / "labels", tmp_path / "labels", tmp_path / "a.png"
    )
    assert "labels: error: " in printed and printed.endswith("a.png: class 6\n")


def test_classify_images_as_cameras_and_windows_save_them(example, tmp_path, capsys):
    six = np.load(EXAMPLES / "digits" / "digits.npz")["image"][0, 0]
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 3  # Upside down, a six is a nine.
    Image.fromarray(np.uint8(255 * six[::-1, ::-1])).save(picture := tmp_path / "a.png", exif=exif)
    (labels := tmp_path / "labels").write_text("".join(f"class {n}\r\n" for n in range(10)), "utf-8-sig")
    assert example("classify_images.py", "--labels", labels, picture).endswith("a.png: class 6\n")
    labels.write_text("a title\n" + labels.read_text())
    with pytest.raises(SystemExit):
        example("classify_images.py", "--labels", labels, picture)
    assert "has 11 lines, and the model has 10 classes" in capsys.readouterr().err


def test_update_weights(example):
    printed, shifted = example("update_weights.py"), "".join(str((int(n) + 1) % 10) for n in LABELS)
    assert f"before: {LABELS}\n" in printed and f"after:  {shifted}\n" in printed
    assert "a bad update changes nothing" in printed
    assert set(re.findall(r"answered (\d+)", printed)) == {LABELS, shifted}


@pytest.mark.slow
def test_embed_texts(example):
    assert "neural network" in example("embed_texts.py", "How do I make my model faster?").splitlines()[0]
