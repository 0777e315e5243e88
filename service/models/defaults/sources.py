"""The public files that the default models are made from."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    location: str  # a URL, or a path on the Hugging Face hub
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def url(self) -> str:
        if "://" in self.location:
            return self.location
        hub = os.environ.get("HF_ENDPOINT", "").strip() or "https://huggingface.co"
        return f"{hub.rstrip('/')}/{self.location}"


YOLOV5N = Source(
    "https://github.com/ultralytics/yolov5/releases/download/v7.0/yolov5n.onnx",
    3_981_910,
    "04f0e55c26f58d17145b36045780fe1250d5bd2187543e11568e5141d05b3262",
)
RESNET18_WEIGHTS = Source(
    "timm/resnet18.a1_in1k/resolve/491b427b45c94c7fb0e78b5474cc919aff584bbf/model.safetensors",
    46_807_446,
    "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
)
IMAGENET_NAMES = Source(  # timm's repository has no class names
    "microsoft/resnet-50/resolve/34c2154c194f829b11125337b98c8f5f9965ff19/config.json",
    69_556,
    "a1be0f56d516d0b55f9844ce0fbfe5fb359195cba6c6c102d41ae6c202c84d5e",
)
