"""Training recipes as projects write them. Each returns a loader of torch's class, given a folder.

`gains.py` builds each one with and without `stoker.patch`, so no recipe knows of stoker.
"""

import json
import os
import random

import cv2
import numpy as np
import recipe_data as data
import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional, v2

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", YOLO_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
END = transforms.ToTensor(), transforms.Normalize(MEAN, STD)
RECIPES = {}


def recipe(title):
    return lambda make: RECIPES.setdefault(make.__name__, (title, make))[1]


def shuffled(dataset, batch_size, collate_fn=None):
    return torch.utils.data.DataLoader(dataset, batch_size, True, collate_fn=collate_fn)


def bert():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


class Numbered:
    def __init__(self, count, **attributes):
        vars(self).update(attributes, count=count)

    def __len__(self):
        return self.count


@recipe("timm's RandAugment")
def randaugment(folder):
    from timm.data import create_transform

    policy = "rand-m9-mstd0.5-inc1"
    steps = create_transform(224, True, auto_augment=policy, interpolation="bicubic", re_prob=0.25)
    return shuffled(ImageFolder(data.classes(folder), steps), 64)


@recipe("TrivialAugment with MixUp")
def mixup(folder):
    steps = [v2.RandomResizedCrop(176), v2.RandomHorizontalFlip()]
    steps += [v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR), v2.PILToTensor()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), v2.RandomErasing(0.1)]
    mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=16), v2.CutMix(num_classes=16)])
    dataset = ImageFolder(data.classes(folder), v2.Compose([*steps, v2.ToPureTensor()]))
    return shuffled(dataset, 64, lambda samples: mix(*torch.utils.data.default_collate(samples)))


class View:
    def __init__(self, side, scale):
        jitter = transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
        crop = transforms.RandomResizedCrop(side, scale, interpolation=Image.Resampling.BICUBIC)
        rest = transforms.RandomHorizontalFlip(), jitter, transforms.RandomGrayscale(0.2)
        self.start, self.end = transforms.Compose([crop, *rest]), transforms.Compose(END)

    def __call__(self, image):
        image = self.start(image)
        if random.random() < 0.5:
            image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
        if random.random() < 0.1:
            image = ImageOps.solarize(image)
        return self.end(image)


@recipe("Six views, as in DINO")
def views(folder):
    six = [View(224, (0.4, 1))] * 2 + [View(96, (0.05, 0.4))] * 4
    dataset = ImageFolder(data.classes(folder), lambda image: [view(image) for view in six])
    return shuffled(torch.utils.data.Subset(dataset, range(64)), 16)


class Boxes(Numbered):
    def __getitem__(self, index):
        image = Image.open(self.root / "images" / f"{index}.jpg").convert("RGB")
        boxes = self.boxes[index].clone()
        if random.random() < 0.5:
            image, boxes[:, 1] = functional.hflip(image), 1 - boxes[:, 1]
        image = functional.resize(image, random.randrange(480, 801, 32))
        return functional.normalize(functional.to_tensor(image), MEAN, STD), boxes


def padded_images(samples):
    images, boxes = zip(*samples, strict=True)
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    batch = torch.zeros(len(images), 3, height, width)
    for image, row in zip(images, batch, strict=True):
        row[:, : image.shape[1], : image.shape[2]].copy_(image)
    return batch, boxes


@recipe("Detection, as in DETR")
def detection(folder):
    root = data.scenes(folder)
    boxes = [torch.tensor(np.loadtxt(root / "labels" / f"{at}.txt", "f4")) for at in range(64)]
    return shuffled(Boxes(64, root=root, boxes=boxes), 4, padded_images)


class Pairs(Numbered):
    def __getitem__(self, index):
        image = Image.open(self.root / "images" / f"{index}.jpg").resize((320, 240))
        mask = Image.open(self.root / "masks" / f"{index}.png")
        mask = np.asarray(mask.resize((320, 240), Image.Resampling.NEAREST))
        labels = np.zeros(mask.shape, np.int64)
        for label, value in enumerate(self.values):
            labels[mask == value] = label
        pixels = np.asarray(image).transpose(2, 0, 1) / 255.0
        return torch.as_tensor(pixels.copy()).float().contiguous(), torch.as_tensor(labels)


@recipe("Segmentation in NumPy")
def pairs(folder):
    return shuffled(Pairs(128, root=data.scenes(folder), values=[0, 4, 3, 2, 1]), 16)


class Masks(Numbered):
    def __getitem__(self, index):
        image = cv2.cvtColor(cv2.imread(f"{self.root}/images/{index}.jpg"), cv2.COLOR_BGR2RGB)
        mask = cv2.imread(f"{self.root}/masks/{index}.png", cv2.IMREAD_GRAYSCALE)
        both = self.steps(image=image, mask=mask)
        return both["image"], both["mask"].long()


@recipe("Segmentation with albumentations")
def masks(folder):
    import albumentations as A

    steps = [A.Resize(320, 320), A.HorizontalFlip(), A.Affine((0.9, 1.1), rotate=(-15, 15))]
    steps += [A.RandomCrop(256, 256), A.RandomBrightnessContrast(), A.Normalize(), A.ToTensorV2()]
    return shuffled(Masks(128, root=data.scenes(folder), steps=A.Compose(steps, seed=0)), 16)


@recipe("ultralytics' mosaic")
def mosaic(folder):
    from ultralytics.cfg import get_cfg
    from ultralytics.data.build import build_yolo_dataset

    about = {"names": dict(enumerate("abcde")), "nc": 5, "channels": 3}
    dataset = build_yolo_dataset(get_cfg(), str(data.scenes(folder) / "images"), 16, about)
    dataset.max_buffer_length = 16  # so that it reads a file a sample, as on a big dataset
    return shuffled(dataset, 16, dataset.collate_fn)


class Clips(Numbered):
    def __getitem__(self, index):
        import av

        first, frames = random.randrange(118), []
        with av.open(f"{self.root}/{index % 16}.mp4") as video:
            stream = video.streams.video[0]
            video.seek(int(first / 30 / stream.time_base), stream=stream)
            for frame in video.decode(stream):
                if round(frame.time * 30) == first + 4 * len(frames):
                    # With more threads, PyAV hangs in a worker that is forked after its first use.
                    frames.append(frame.to_ndarray(format="rgb24", threads=1))
                if len(frames) == 8:
                    break
        return self.steps(torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2))


@recipe("Video clips")
def clips(folder):
    steps = [v2.RandomCrop(112), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    steps = v2.Compose([*steps, v2.Normalize(MEAN, STD)])
    return shuffled(Clips(32, root=data.videos(folder), steps=steps), 4)


@recipe("A Hugging Face table of images")
def captions(_folder):
    import datasets

    rng, tokenizer = np.random.default_rng(0), bert()
    images = [{"bytes": data.jpeg(rng), "path": None} for _ in range(96)]
    table = datasets.Dataset.from_dict({"image": images, "text": data.texts(96, 20)})
    crop = transforms.Resize(256), transforms.RandomCrop(256), transforms.RandomHorizontalFlip()
    steps = transforms.Compose([*crop, *END])

    def prepare(rows):
        tokens = tokenizer(rows["text"], max_length=77, padding="max_length", return_tensors="pt")
        return {"pixels": [steps(x.convert("RGB")) for x in rows["image"]], "ids": tokens.input_ids}

    return shuffled(table.cast_column("image", datasets.Image()).with_transform(prepare), 16)


@recipe("WebDataset's tar shards")
def shards(folder):
    import webdataset

    steps = transforms.Compose([transforms.RandomResizedCrop(224, (0.5, 1)), *END])
    stream = webdataset.WebDataset(f"{data.shards(folder)}/{{0..1}}.tar", shardshuffle=False)
    stream = stream.shuffle(64, seed=0).decode("pilrgb").to_tuple("jpg", "txt")
    return torch.utils.data.DataLoader(stream.map_tuple(steps, len), 64)


class Sentences(Numbered):
    def __getitem__(self, index):
        options = {"max_length": 128, "padding": "max_length", "truncation": True}
        tokens = self.tokenizer(self.texts[index], **options, return_tensors="pt")
        ids, mask = tokens["input_ids"].flatten(), tokens["attention_mask"].flatten()
        return ids, mask, torch.tensor(index % 2)


@recipe("A tokenizer in each sample")
def sentences(_folder):
    return shuffled(Sentences(2048, texts=data.texts(2048, 60), tokenizer=bert()), 32)


@recipe("Transformers' padding collator")
def padded(_folder):
    import datasets
    from transformers import DataCollatorWithPadding

    tokenizer = bert()
    columns = {**tokenizer(data.texts(4096, 120)), "labels": [0, 1] * 2048}
    return shuffled(datasets.Dataset.from_dict(columns), 32, DataCollatorWithPadding(tokenizer))


class Speech(Numbered):
    def __getitem__(self, index):
        import librosa
        import soundfile

        wave, rate = soundfile.read(self.root / f"{index}.flac", dtype="float32")
        wave = librosa.resample(wave, orig_sr=rate, target_sr=16_000)
        mel = librosa.feature.melspectrogram(
            y=wave, sr=16_000, n_fft=400, hop_length=160, n_mels=80
        )
        frames = torch.from_numpy(np.log(mel + 1e-6)).T
        frames = (frames - frames.mean(0)) / frames.std(0)
        band, moment = random.randrange(70), random.randrange(len(frames) - 40)
        frames[:, band : band + 10] = frames[moment : moment + 40] = 0
        return frames, index % 10


def padded_speech(samples):
    frames, labels = zip(*samples, strict=True)
    return torch.nn.utils.rnn.pad_sequence(frames, batch_first=True), torch.tensor(labels)


@recipe("Speech with librosa")
def speech(folder):
    return shuffled(Speech(96, root=data.recordings(folder)), 16, padded_speech)


@recipe("MONAI's CT volumes")
def volumes(folder):
    import monai
    from monai import transforms as M

    keys, root = ["image", "label"], data.scans(folder)
    steps = [
        M.LoadImaged(keys),
        M.EnsureChannelFirstd(keys),
        M.Orientationd(keys, "RAS", labels=None),
    ]
    steps += [M.Spacingd(keys, (1.5, 1.5, 2.0), mode=("bilinear", "nearest"))]
    steps += [M.ScaleIntensityRanged("image", -57, 164, 0, 1, clip=True)]
    steps += [M.RandSpatialCropd(keys, (64, 64, 64)), M.RandFlipd(keys, 0.5, 0)]
    files = [{key: f"{root}/{key}{at}.nii.gz" for key in keys} for at in range(6)]
    dataset = monai.data.Dataset(files, M.Compose(steps).set_random_state(0))
    return monai.data.DataLoader(dataset, batch_size=2, shuffle=True)


class Clouds(Numbered):
    def __getitem__(self, index):
        points = np.loadtxt(self.root / f"{index}.txt", delimiter=",").astype(np.float32)[:1024, :3]
        points -= points.mean(0)
        points /= np.sqrt((points**2).sum(1)).max()
        with open(self.root / f"{index}.json") as file:
            label = json.load(file)["class"]
        return points * np.random.uniform(0.8, 1.25) + np.random.uniform(-0.1, 0.1, 3), label


@recipe("Point clouds from text")
def points(folder):
    return shuffled(Clouds(64, root=data.clouds(folder)), 16)


@recipe("PyTorch Geometric's graphs")
def graphs(_folder):
    from torch_geometric import loader
    from torch_geometric.data import Data

    def molecule(atoms):
        bonds = torch.randint(atoms, (2, 2 * atoms))
        return Data(torch.rand(atoms, 9), bonds, y=torch.tensor([atoms % 2]))

    return loader.DataLoader([molecule(random.randrange(10, 40)) for _ in range(4096)], 64, True)
