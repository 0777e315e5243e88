"""Invented sites, whose limits can be worked out by hand."""

from service.models.profiles import ModelProfile, timed_settings
from service.tools.planning.inputs import read_portable
from tests.cameras import camera_table
from tests.service.tools.report.examples import profile

NO_HOST = ("--decode-ms", 0, "--front-ms", 0)


def model_table(name, *lines):
    return "\n".join([f"[models.{name}]", f'path = "{name}.onnx"', *lines, ""])


def camera(name="gate", **keys):
    return camera_table(name, "rtsp://192.0.2.7/main", **keys)


def write_site(folder, tables, replicas, pairs=(), cores=8):
    """The configuration's file and the profile's. A model whose name begins with yolo is a detector."""
    config, stored = folder / "abreast.toml", folder / "profile.json"
    config.write_text(tables)
    models = {
        name: ModelProfile(
            task="detect" if name.startswith("yolo") else "classify",
            takes_images=name != "raw",
            sha256="0" * 64,
            settings=timed_settings(model),
        )
        for name, model in read_portable(config).models.items()
    }
    update = {"models": models, "cpu_cores": cores}
    profile(replicas, pairs, levels=()).model_copy(update=update).save(stored)
    return config, stored
