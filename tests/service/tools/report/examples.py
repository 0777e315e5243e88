"""Invented profiles and server replies, with figures that a test can work out by hand."""

from datetime import datetime, timezone

from service.api.views import Contention
from service.models.profiles import (
    Batch,
    Interval,
    Peak,
    PipelineProfile,
    Profile,
    ReplicaProfile,
    RunTimes,
    Slowed,
    Together,
    UnderLoad,
)
from service.telemetry.board import Board
from service.telemetry.clocks import Clock
from service.tools.report.server import Server

LOCKED = Clock(mhz=1300, max_mhz=1300, locked=True)
ORIN = Board(
    name="An invented Orin",
    is_jetson=True,
    dla_cores=2,
    power_mode="MAXN",
    emc=LOCKED,
    gpu=LOCKED,
    dla=LOCKED,
    peak_gbps=204.8,
)
LAPTOP = Board(name="An invented laptop")
ODD_NAME = "<img src=x onerror=alert(1)>&\"'$\\frac$ [bold]摄像头 😀 {{x}} a.b@c </title></svg> [name 1]"


def interval(value, width=0.01):
    return Interval(value=value, low=value * (1 - width), high=value * (1 + width))


def timing(ms):
    return RunTimes(mean_ms=interval(ms), p50_ms=interval(ms), p99_ms=interval(1.025 * ms, 0.02), runs=1000)


def replica(model, device, ms, gbps, **changes):
    usual = {
        "hardware": f"the {device} of an invented board",
        "engine_key": "key",
        "precision": "fp16",
        "deadline_ms": 20,
        "priority": 2,
        "alone": timing(ms),
        "paced": timing(ms),
        "rate_per_s": 30,
        "prepare_ms": 2,
        "finish_ms": 0,
        "megapixels": 0.3,
        "host_bytes": 0,
        "demand_source": "counter",
    }
    return ReplicaProfile(model=model, device=device, demand_gbps=gbps, **{**usual, **changes})


def profile(replicas, pairs=(), *, per_gbps=0.005, control=1.0, levels=(20, 40, 60, 80), width=0.01, board=ORIN):
    """`pairs` holds (victim, co-runners, slowdown), by index. A load slows each replica by `per_gbps` a GB/s."""

    def slowed(entry, slowdown):
        ms = entry.alone.mean_ms.value * slowdown
        return {"victim": entry.label, "timing": timing(ms), "slowdown": interval(slowdown, width)}

    return Profile(
        created=datetime(2025, 1, 2, tzinfo=timezone.utc),
        seconds=90,
        repeats=6,
        board=board,
        generator="an invented load",
        peak=Peak(gbps=140, source="counter"),
        replicas=replicas,
        together=[
            Together(**slowed(replicas[victim], slowdown), beside=[replicas[other].label for other in others])
            for victim, others, slowdown in pairs
        ],
        loads=[
            UnderLoad(**slowed(entry, control * (1 + per_gbps * gbps)), outside_gbps=gbps)
            for entry in replicas
            for gbps in levels
        ],
        controls=[Slowed(**slowed(entry, control)) for entry in replicas if levels],
    )


def pair(slowdowns=(1.25, 1.1), *, names=("yolo", "resnet"), first=(), second=(), **options):
    """4 ms on the DLA and 2 ms on the GPU. By default the loads explain both slowdowns exactly."""
    replicas = [replica(names[0], "dla:0", 4, 20, **dict(first)), replica(names[1], "gpu", 2, 50, **dict(second))]
    return profile(replicas, [(0, [1], slowdowns[0]), (1, [0], slowdowns[1])], **options)


def staged(deadline_ms=12, pipeline_ms=30):
    """yolo is DLA, GPU, DLA. resnet takes batches. The last of yolo's is slowed."""
    batches = [
        Batch(inputs=size, timing=timing(ms), demand_gbps=55, demand_source="estimate")
        for size, ms in ((2, 2.4), (4, 3.2))
    ]
    of_yolo = {"deadline_ms": deadline_ms, "priority": 1, "precision": "fp16"}
    later = {**of_yolo, "segment_of": "yolo", "megapixels": 0}
    replicas = [
        replica("yolo", "dla:0", 4, 20, **of_yolo),
        replica("yolo (segment 2)", "gpu", 0.8, 10, **later, prepare_ms=0.1),
        replica("yolo (segment 3)", "dla:0", 3.2, 20, **later, prepare_ms=0.2, finish_ms=0.5),
        replica("resnet", "gpu", 2, 50, batches=batches, crop_ms=0.3, finish_ms=0.1),
    ]
    measured = profile(replicas, [(0, [3], 1.0), (3, [0], 1.0), (2, [3], 1.5), (3, [2], 1.1)])
    pipeline = PipelineProfile(name="my cars", detector="yolo", crops={"resnet": 7}, deadline_ms=pipeline_ms)
    return Profile.model_validate(dict(measured) | {"pipelines": [pipeline]})


def contention(*, names=("yolo", "resnet"), observed=(1.3, 1.02), counts=(), bandwidth=(), lane=(), mix=(), **changes):
    devices, labels = ("dla:0", "gpu"), (f"{names[0]}@dla:0", f"{names[1]}@gpu")
    first_lane, given_mix = dict(lane), dict(mix)
    lane = {"hardware": "an invented device", "stand_in": False, "pid": 1, "state": "ready", "restarts": 0}
    lane |= {"last_error": None, "queue_depth": 0, "held": False, "holds": 7}
    usual = {"deadline_ms": 20, "priority": 2, "offered": 1000, "admitted": 1000, "on_time": 998, "late": 2}
    usual |= {"dropped": 0, "refused": 0, "refusals": {}, "abandoned": 0, "invalid": 0, "failed": 0}
    memory = {"measured_gbps": None, "source": "none", "reason": "No counter.", "own_gbps": 30, "outside_gbps": None}
    memory |= {"peak_gbps": 140, "peak_source": "assumed", "budget_gbps": None}
    solo = {"precision": "fp16", "solo_ms": 4, "correction": 1, "demand_gbps": 20, "source": "prior"}
    mix = {"believed": 1.2, "predicted": 1.2, "source": "prior", "excluded": False} | given_mix
    fields = {
        "policy": "contention",
        "uptime_s": 600,
        "board": ORIN,
        "profile": {"state": "current", "reason": None},
        "bandwidth": memory | dict(bandwidth),
        "lanes": [{**lane, "device": device, "models": [name]} for name, device in zip(names, devices, strict=True)],
        "replicas": [
            {
                **solo,
                "model": names[index],
                "device": devices[index],
                "predicted_slowdown": 1.2,
                "observed_slowdown": observed[index],
                "mixes": [{**mix, "beside": [labels[1 - index]], "observed": observed[index]}],
            }
            for index in (0, 1)
        ],
        "models": [{**usual, "name": names[0], **dict(counts)}, {**usual, "name": names[1]}],
    }
    fields["lanes"][0] |= first_lane
    return Contention.model_validate(fields | changes)


def server(**options):
    return Server(url="http://127.0.0.1:8000", contention=contention(**options))
