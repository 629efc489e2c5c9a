"""The baseline of `benchmarks.embedding`: both default models in transformers, in float32.

It runs in an environment that has torch, transformers and Pillow. Each line of standard input is
a JSON list of files, and each line of output has their DINOv2 class tokens.
"""

import json
import sys
from itertools import batched

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel, SiglipVisionModel

BATCH_SIZE = 8
IMAGENET_MEAN = np.float32([0.485, 0.456, 0.406])
IMAGENET_STD = np.float32([0.229, 0.224, 0.225])


def preprocess_images(images, resolution, resample, mean, std):
    resized = [image.resize((resolution, resolution), resample) for image in images]
    pixels = (np.array(resized, np.float32) / 255 - mean) / std
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def main():
    small_resolution, large_resolution = map(int, sys.argv[1:])
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    small_model = AutoModel.from_pretrained("facebook/dinov2-small")
    large_model = SiglipVisionModel.from_pretrained("google/siglip2-base-patch16-224")
    for line in sys.stdin:
        vectors = []
        for files in batched(json.loads(line), BATCH_SIZE):
            images = [Image.open(file).convert("RGB") for file in files]
            pixels = preprocess_images(images, large_resolution, Image.BILINEAR, 0.5, 0.5)
            large_model(pixels, interpolate_pos_encoding=True)
            pixels = preprocess_images(
                images, small_resolution, Image.BICUBIC, IMAGENET_MEAN, IMAGENET_STD
            )
            vectors += small_model(pixels).pooler_output.tolist()
        print(json.dumps(vectors), flush=True)


if __name__ == "__main__":
    main()
