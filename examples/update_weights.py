"""Gives a running service new weights, without a pause and without a wrong answer.

    python examples/update_weights.py

Four threads stand for a server's request handlers, and share one engine. Meanwhile a checkpoint arrives whose last
layer names each digit as the next one. Every answer comes wholly from the old weights or wholly from the new.
"""

import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import save_file

import tensorkiln as tk

DIGITS = Path(__file__).parent / "digits"
HEAD = ("0.14.weight", "0.14.bias")  # `engine.weights` lists the names.


def save_checkpoint(path):
    """What a training job would write: any of the weights, under their ONNX names."""
    weights = {
        x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(DIGITS / "digits.onnx").graph.initializer
    }
    save_file({name: np.roll(weights[name], 1, axis=0) for name in HEAD}, path)


def main():
    engine = tk.build(DIGITS / "digits.onnx", refittable=True)
    request, stop = dict(np.load(DIGITS / "digits.npz")), threading.Event()

    def answer():
        return "".join(map(str, engine.run(request)["probabilities"].argmax(axis=1)))

    def handle_requests():
        answers = Counter()
        while not stop.is_set():
            answers[answer()] += 1
        return answers

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4) as pool:
        save_checkpoint(checkpoint := Path(folder, "tuned.safetensors"))
        print("before:", answer())
        handlers = [pool.submit(handle_requests) for _ in range(4)]
        try:
            time.sleep(0.2)
            try:
                engine.refit({HEAD[1]: np.zeros(11, np.float32)})
            except tk.Error as error:
                print("a bad update changes nothing:", str(error).splitlines()[0])
            engine.refit(checkpoint)
            print("after: ", answer())
            time.sleep(0.2)
        finally:
            stop.set()
    for digits, count in sum((handler.result() for handler in handlers), Counter()).items():
        print(f"answered {digits} {count:,} times")


if __name__ == "__main__":
    main()
