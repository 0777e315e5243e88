import numpy as np


def tiny_weights(classes=3):
    """ResNet-18's layers with a few channels each."""
    rng = np.random.default_rng(0)
    weights = {}

    def add(conv, norm, inputs, outputs, side):
        weights[f"{conv}.weight"] = rng.normal(0, (inputs * side * side) ** -0.5, (outputs, inputs, side, side))
        for part, low, high in (("weight", 0.5, 1.5), ("bias", 0, 0.5), ("running_mean", -0.3, 0.3)):
            weights[f"{norm}.{part}"] = rng.uniform(low, high, outputs)
        weights[f"{norm}.running_var"] = rng.uniform(0.3, 2, outputs)

    add("conv1", "bn1", 3, 4, 7)
    width = 4
    for stage in range(1, 5):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            add(f"{block}.conv1", f"{block}.bn1", width, stage + 3, 3)
            add(f"{block}.conv2", f"{block}.bn2", stage + 3, stage + 3, 3)
            if width != stage + 3:
                add(f"{block}.downsample.0", f"{block}.downsample.1", width, stage + 3, 1)
            width = stage + 3
    weights |= {"fc.weight": rng.normal(size=(classes, width)), "fc.bias": rng.normal(size=classes)}
    return {name: value.astype(np.float32) for name, value in weights.items()}
