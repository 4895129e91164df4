"""Labels pictures with an image classifier.

    python examples/classify_images.py                  # the digit classifier, on its 16 held-out digits
    python examples/classify_images.py --model resnet50.onnx --imagenet --labels labels.txt cat.jpg dog.png

The model takes one [batch, channels, height, width] input. Pictures need Pillow.
"""

import argparse
from pathlib import Path

import numpy as np

import tensorkiln as tk

DIGITS = Path(__file__).parent / "digits"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pixels(path, shape, imagenet):
    """From 0 to 1 and channels first, or the error if the file is no picture."""
    from PIL import Image, ImageOps

    channels, height, width = shape
    try:
        with Image.open(path) as picture:
            upright = ImageOps.exif_transpose(picture)
            fitted = ImageOps.fit(upright.convert("L" if channels == 1 else "RGB"), (width, height))
    except OSError as error:
        return tk.Error(str(error))
    x = np.atleast_3d(np.float32(fitted) / 255)
    return ((x - MEAN) / DEVIATION if imagenet else x).transpose(2, 0, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pictures", nargs="*")
    parser.add_argument("--model", default=DIGITS / "digits.onnx")
    parser.add_argument("--labels", type=Path, help="a text file with one class a line")
    parser.add_argument("--imagenet", action="store_true", help="normalise by ImageNet's mean and deviation")
    args = parser.parse_args()

    engine = tk.build(args.model)
    (image,), classes = engine.inputs, engine.outputs[0].shape[-1]
    labels = args.labels.read_text("utf-8-sig").strip().splitlines() if args.labels else range(classes)
    if len(labels) != classes:
        parser.error(f"{args.labels} has {len(labels)} lines, and the model has {classes} classes")
    if args.pictures:
        pictures = {path: pixels(path, image.shape[1:], args.imagenet) for path in args.pictures}
    else:
        pictures = {f"digit {n}": x for n, x in enumerate(np.load(DIGITS / "digits.npz")["image"])}

    # The predictor makes the batches. An error keeps its place among the results.
    records = [x if isinstance(x, tk.Error) else {image.name: x} for x in pictures.values()]
    for name, result in zip(pictures, tk.Predictor(engine).predict(records)):
        if isinstance(result, tk.Error):
            print(f"{name}: error: {result}")
        else:
            best = result[engine.outputs[0].name].argmax()
            print(f"{name}: {labels[best]}")


if __name__ == "__main__":
    main()
