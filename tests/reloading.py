"""A site whose detector is replaced again and again under load, for a test and a benchmark."""

import threading
from collections import Counter
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import numpy_helper

from service.models.defaults.embedded import SHAPES_MODEL
from tests.scenes import PICTURE, shapes_table

MOST_REQUESTS = 1_000_000


def retrained(number):
    """The embedded detector with other biases in its head, so that each number gives other scores, even in FP16."""
    model = onnx.load(SHAPES_MODEL)
    weights = {each.name: each for each in model.graph.initializer}
    reshaped = {node.input[0] for node in model.graph.node if node.op_type == "Reshape"}
    for node in model.graph.node:
        if node.op_type == "Conv" and node.output[0] in reshaped:
            bias = weights[node.input[2]]
            bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + np.float32(0.02 * number), bias.name))
    return model.SerializeToString()


class Site:
    """The model `changing` has other weights and other labels in each version. `steady` shares its lanes."""

    def __init__(self, folder, *devices, **keys):
        self.config, self.model, self._labels = folder / "abreast.toml", folder / "m.onnx", folder / "labels.txt"
        changing = shapes_table("changing", *devices, path=str(self.model), labels=str(self._labels), **keys)
        self.tables = changing + shapes_table("steady", *devices, **keys)
        self.write(0)

    def write(self, version):
        self.model.write_bytes(retrained(version))
        self._labels.write_text("\n".join(f"v{version}-{number}" for number in range(5)))
        self.config.write_text(self.tables)

    def damage(self, way):
        """Returns words that the refusal must hold."""
        if way % 3 == 0:
            self.model.write_bytes(self.model.read_bytes()[:5000])
            return "m.onnx"
        if way % 3 == 1:
            self.config.write_text(self.tables + "deadline_ms =")
            return "abreast.toml"
        self._labels.write_text("only\ntwo")
        return "labels.txt"


def answer_in(reply):
    """The device, the version that the labels are of, and the scores, which tell the version of the weights."""
    found = reply.json()["detections"]
    (version,) = {each["label"].partition("-")[0] for each in found}
    return reply.json()["device"].partition(":")[0], version, tuple(each["score"] for each in found)


class Tally:
    def __init__(self):
        self.statuses = Counter()
        self.answers = Counter()  # of `changing`
        self.latencies_ms = {"changing": [], "steady": []}

    @property
    def is_unmixed(self):
        """On each kind of device, a version's labels came with one set of scores, and that with no other labels."""
        by_labels = {(device, version) for device, version, _ in self.answers}
        by_scores = {(device, scores) for device, _, scores in self.answers}
        return len(by_labels) == len(by_scores) == len(self.answers)


@contextmanager
def under_load(server, models, pause_s):
    """A client for each of the models, which sends one request after another."""
    tally, stop, lock = Tally(), threading.Event(), threading.Lock()

    def send(model):
        for _ in range(MOST_REQUESTS):
            try:
                reply = server.infer(model, PICTURE)
                with lock:
                    tally.statuses[reply.status_code] += 1
                    tally.latencies_ms[model].append(1000 * reply.elapsed.total_seconds())
                    if model == "changing" and reply.status_code == 200:
                        tally.answers[answer_in(reply)] += 1
            except Exception as error:
                tally.statuses[repr(error)] += 1
            if stop.wait(pause_s):
                return

    clients = [threading.Thread(target=send, args=(model,)) for model in models]
    for client in clients:
        client.start()
    try:
        yield tally
    finally:
        stop.set()
        for client in clients:
            client.join()
