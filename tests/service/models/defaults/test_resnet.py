import numpy as np
import onnx
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view

from service.models.defaults.resnet import onnx_from_weights
from tests.service.models.defaults.tiny_resnet import tiny_weights


def windows(x, side, stride):
    padded = np.pad(x, [(0, 0), (side // 2,) * 2, (side // 2,) * 2])
    return sliding_window_view(padded, (side, side), (1, 2))[:, ::stride, ::stride]


def unfolded_logits(weights, x):
    def layer(conv, norm, x, stride=1):
        kernel = weights[f"{conv}.weight"]
        y = np.einsum("chwij,ocij->hwo", windows(x, kernel.shape[-1], stride), kernel, optimize=True)
        y = (y - weights[f"{norm}.running_mean"]) / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        return (y * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]).transpose(2, 0, 1)

    x = windows(layer("conv1", "bn1", x, 2).clip(0), 3, 2).max(axis=(3, 4))
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = layer(f"{block}.conv1", f"{block}.bn1", x, 2 if shrinks else 1).clip(0)
        shortcut = layer(f"{block}.downsample.0", f"{block}.downsample.1", x, 2) if shrinks else x
        x = (layer(f"{block}.conv2", f"{block}.bn2", y) + shortcut).clip(0)
    return weights["fc.weight"] @ x.mean(axis=(1, 2)) + weights["fc.bias"]


def test_the_folded_graph_computes_what_the_layers_do():
    weights = tiny_weights()
    model = onnx_from_weights(weights, None)
    onnx.checker.check_model(model, full_check=True)
    images = np.random.default_rng(1).normal(size=(1, 3, 224, 224)).astype(np.float32)
    (logits,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"images": images})
    np.testing.assert_allclose(logits[0], unfolded_logits(weights, images[0]), rtol=1e-4, atol=1e-4)
