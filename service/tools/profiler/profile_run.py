"""A profile of the configured models on this machine's devices."""

import os
from contextlib import ExitStack, closing

from service.common.progress import ShareProgress
from service.models.placement import Placement
from service.models.profiles import ModelProfile, Profile, timed_settings
from service.models.stages import with_segments
from service.telemetry.board import read_board, read_heat
from service.telemetry.memory_load import MemoryLoad
from service.tools.profiler.cpu_generator import CpuGenerator
from service.tools.profiler.measurement import Method, measure_profile
from service.tools.profiler.process_executor import ProcessExecutor
from service.tools.profiler.replicas import describe_replicas


def profile_placements(
    placements: list[Placement],
    method: Method,
    image: bytes | None,
    device_timeout_s: float | None,
    progress: ShareProgress,
) -> Profile:
    board = read_board()
    with ExitStack() as stack:
        load = stack.enter_context(MemoryLoad(board))
        executors, segments = {}, with_segments(placements)
        for device in dict.fromkeys(str(placed.device) for placed in segments):  # in turn: each times its host stages
            progress(0.0, f"loading {device}")
            own = [placed for placed in segments if str(placed.device) == device]
            executors[device] = stack.enter_context(closing(ProcessExecutor(own, board, image, device_timeout_s)))
        warm_ups = {replica: each for executor in executors.values() for replica, each in executor.warm_ups.items()}
        replicas = describe_replicas(placements, warm_ups)
        for device, executor in executors.items():
            executor.replicas = [replica for replica in replicas if replica.device == device]
        generator = stack.enter_context(closing(CpuGenerator()))
        counter = (lambda: load.read().gbps) if board.is_jetson else None
        profile = measure_profile(
            list(executors.values()), generator, board, method, counter=counter, read_heat=read_heat, progress=progress
        )
    notes = []
    if any(entry.device == "gpu" and not entry.stand_in for entry in profile.replicas) and not board.is_jetson:
        notes.append("This is no Jetson: a GPU here has memory of its own, which the CPU's load does not reach.")
    if read_board().settings() != board.settings() and not profile.was_throttled:
        notes.append("The power mode or the clock settings changed during the measurement. Profile again.")
    models = {placed.name: _describe_model(placed) for placed in placements}
    cores = len(os.sched_getaffinity(0))
    return profile.model_copy(update={"notes": (*profile.notes, *notes), "cpu_cores": cores, "models": models})


def _describe_model(placed: Placement) -> ModelProfile:
    plan, settings = placed.artifact.plan, timed_settings(placed.config)
    return ModelProfile(task=plan.task, takes_images=bool(plan.image), sha256=placed.artifact.sha256, settings=settings)
