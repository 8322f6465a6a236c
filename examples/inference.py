"""Inference with a new dataset and a new loader for each request.

The fork server starts the workers, so a request costs the same whatever this process holds.
"""

import io
import time

import numpy as np
import torch
from PIL import Image

import stoker


class Uploads(torch.utils.data.Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index])).convert("RGB").resize((64, 64))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def answer(model, files):
    loader = stoker.DataLoader(
        Uploads(files), 8, num_workers=2, multiprocessing_context="forkserver"
    )
    with torch.no_grad():
        return torch.cat([model(images).argmax(1) for images in loader]).tolist()


def upload(shade):
    file = io.BytesIO()
    Image.new("RGB", (320, 240), (shade, 90, 200)).save(file, "JPEG")
    return file.getvalue()


def main():
    stoker.warm()  # the launcher imports torch while the model loads
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 64), torch.nn.Flatten())
    for request, count in enumerate([12, 30, 7, 21]):
        files, started = [upload(8 * i) for i in range(count)], time.perf_counter()
        classes = answer(model, files)
        milliseconds = 1000 * (time.perf_counter() - started)
        print(f"request {request}: {len(classes)} images classified in {milliseconds:.0f} ms")


if __name__ == "__main__":
    main()
