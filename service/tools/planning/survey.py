"""From a configuration, its profile and the user's figures to the site that is planned for."""

import math
from dataclasses import replace

from engines.core.errors import AbreastError
from engines.tasks.detect import Detect
from engines.tasks.registry import TASKS
from service.admission.interface import SchedulerSettings
from service.cameras.feed import source_spec
from service.config.cameras import CameraConfig
from service.config.schema import Config
from service.config.validation import suggest
from service.models.profiles import Profile
from service.runtime.lane_set import decoders_for
from service.tools.planning import assumptions as usual
from service.tools.planning.assumptions import Assumption, AssumptionLog, GivenFigures
from service.tools.planning.model_costs import ModelCosts
from service.tools.planning.site import Site, VideoSource, Workload
from service.tools.simulator.routes import Crops, lone_s, route_of
from service.tools.simulator.world import CropCounts, Route

_NV12_BYTES = 1.5  # a pixel
_LEAST_RATE = 0.01  # a second. A lower one would stretch a simulation, and change nothing
_NEW_CAMERA = "NAME"


def survey(config: Config, profile: Profile, given: GivenFigures) -> tuple[Site, tuple[Assumption, ...]]:
    surveyor = _Surveyor(config, profile, given)
    return surveyor.site(), surveyor.log.entries()


class _Surveyor:
    def __init__(self, config: Config, profile: Profile, given: GivenFigures) -> None:
        self.log = AssumptionLog()
        self._config, self._profile, self._given = config, profile, given
        self._costs = ModelCosts(config, profile)
        self._megapixels: dict[str, float] = {}  # by model, of the largest frames that cameras send it

    def site(self) -> Site:
        config, given = self._config, self._given
        self._check_names()
        cameras = config.cameras or {_NEW_CAMERA: CameraConfig(url="rtsp://camera")}
        each_camera = {name: self._camera(name, camera) for name, camera in cameras.items()}
        workloads: list[Workload] = []
        for workload in each_camera.values():
            if workload not in workloads:
                workloads.append(workload)
        kinds = {name: workloads.index(workload) for name, workload in each_camera.items()}
        workloads = [
            replace(each, tables=tuple(f"cameras.{name}" for name in kinds if kinds[name] == index))
            for index, each in enumerate(workloads)
        ]
        workloads += self._clients([each.route for each in workloads])
        cores = given.cores or self._profile.cpu_cores or usual.CORES
        front_ms = usual.FRONT_MS if given.front_ms is None else given.front_ms
        if given.cores or not self._profile.cpu_cores:
            self.log.note(f"{cores} CPU cores", None, "--cores", given=bool(given.cores))
        text = f"{front_ms:g} ms of the front's thread for each job"
        self.log.note(text, None, "--front-ms", given=given.front_ms is not None)
        estimates, admission = self._costs.with_frames(self._megapixels), config.admission
        decoders = decoders_for(cores, len({replica.device for replica in estimates.solo}))
        return Site(
            workloads=tuple(workloads),
            configured=tuple(kinds[name] for name in config.cameras),
            added=(kinds[given.like],) if given.like else tuple(kinds.values()),
            models=self._costs.scheduled(),
            estimates=estimates,
            settings=SchedulerSettings(admission.policy, admission.max_queue, admission.budget_gbps, decoders, True),
            noise=self._costs.noise(),
            cores=cores,
            front_s=front_ms / 1000,
        )

    def _check_names(self) -> None:
        config, given = self._config, self._given
        for flag in (given.source_fps, given.size, given.decode_ms):
            flag.check_names(config.cameras, "camera")
        cropping = {name: None for key, each in config.pipelines.items() for name in (key, *each.models[1:])}
        given.crops.check_names(cropping, "pipeline or crop model")
        given.rate.check_names([*config.models, *config.pipelines], "model or pipeline")
        if given.like is not None and given.like not in config.cameras:
            remedy = suggest(given.like, config.cameras) if config.cameras else "Add its table first"
            raise AbreastError(f"--like: no camera is named {given.like!r}. {remedy}.")

    def _camera(self, name: str, camera: CameraConfig) -> Workload:
        """Without its table, so that cameras that are alike are equal."""
        source, megapixels = self._source(name, camera)
        per_second = max(_LEAST_RATE, min(camera.fps or math.inf, source.fps))
        # A tracked object's crop is looked at in the first frame after `reclassify_s`.
        frames_a_crop = max(1, math.ceil(camera.reclassify_s * per_second)) if camera.track else 1
        route = self._route(camera.model or self._first_detector(name), 1 / frames_a_crop)
        route = replace(route, priority=camera.priority or route.priority)
        route = replace(route, deadline_s=camera.deadline_ms / 1000) if camera.deadline_ms else route
        if (known := self._profile.models.get(route.model)) and not known.takes_images:
            raise AbreastError(f"cameras.{name}.model: {route.name} takes tensors, not an image. Name an image model.")
        if route.counts and frames_a_crop > 1:
            text = f"Tracks last, so an object is cropped in one frame of {frames_a_crop}, by reclassify_s"
            self.log.note(text, self._shown(name))
        if not self._costs.has_timed_frames(route.model):
            self.log.note("A frame takes as long to prepare as the profile's JPEG", route.model)
        self._megapixels[route.model] = max(megapixels, self._megapixels.get(route.model, 0.0))
        return self._costs.workload(route, per_second, megapixels, source)

    def _source(self, name: str, camera: CameraConfig) -> tuple[VideoSource, float]:
        """And the megapixels of the frames that it passes on."""
        given, note, shown = self._given, self.log.note, self._shown(name)
        fps = given.source_fps.of(name) or max(usual.SOURCE_FPS, camera.fps or 0.0)
        note(f"{fps:g} frames a second are sent", shown, "--source-fps", given=bool(given.source_fps.of(name)))
        width, height = camera.capture_size or given.size.of(name) or usual.SIZE
        if not camera.capture_size:
            note(f"Frames are {width}x{height}", shown, "--size", given=bool(given.size.of(name)))
        spec, sent = source_spec(camera, self._profile.board.is_jetson), width * height / 1e6
        if (decode_ms := given.decode_ms.of(name)) is None:
            rate = usual.HARDWARE_MS_PER_MEGAPIXEL if spec.hardware else usual.SOFTWARE_MS_PER_MEGAPIXEL
            decode_ms = float(f"{rate * sent:.2g}")
        how = "beside the hardware decoder, which keeps up" if spec.hardware else "to decode"
        text = f"A frame takes {decode_ms:g} ms of a CPU core {how}"
        note(text, shown, "--decode-ms", given=given.decode_ms.of(name) is not None)
        passed = math.prod(spec.size_for(width, height)) / 1e6
        # Each frame is written, and read for the next. One that is passed on is read, written and read again.
        gbps = _NV12_BYTES * (2 * sent * fps + 3 * passed * min(camera.fps or fps, fps)) / 1e3
        return VideoSource(fps, camera.fps is not None, decode_ms / 1000, gbps), passed

    def _shown(self, camera: str) -> str:
        return camera if self._config.cameras else "each camera"

    def _first_detector(self, camera: str) -> str:
        models, known = self._config.models, self._profile.models
        where = f"cameras.{camera}" if self._config.cameras else "The configuration has no camera"
        for name in models:
            if name not in known and len(models) > 1:
                raise AbreastError(
                    f"{where}: this profile is too old to tell which model is the first detector. "
                    "Run `abreast profile` again, or name a model in a camera's table."
                )
            if name not in known or isinstance(TASKS[known[name].task], Detect):
                if not self._config.cameras:
                    self.log.note(f"Each camera sends all its frames to {name}. Add a camera's table for anything else")
                return name
        raise AbreastError(f"{where}: there is no detector to feed. Add one, or name a model in a camera's table.")

    def _route(self, name: str, cropped_share: float = 1.0) -> Route:
        config, costs = self._config, self._costs
        if (pipeline := config.pipelines.get(name)) is None:
            return route_of(name, name, (), costs.solo, costs.deadline_s(name), config.models[name].priority)
        profiled = next((each.crops for each in self._profile.pipelines if each.name == name), {})
        crops, spread = [], self._given.crop_spread or "poisson"
        for each in pipeline.crops:
            given = self._given.crops.of(each.model, name)
            mean = min(each.max_count, profiled.get(each.model, usual.CROPS) if given is None else given)
            text = f"A frame has {mean:g} objects for {each.model} on average"
            self.log.note(text, name, "--crops", given=given is not None)
            crops.append(Crops(each.model, CropCounts(mean * cropped_share, spread), each.max_count))
        text = f"The number of crops {usual.CROP_SPREADS[spread]}"
        self.log.note(text, name, "--crop-spread", given=bool(self._given.crop_spread))
        deadline_s = costs.deadline_s(pipeline.detector) + max(map(costs.deadline_s, pipeline.models[1:]))
        deadline_s = pipeline.deadline_ms / 1000 if pipeline.deadline_ms else deadline_s
        priority = pipeline.priority or config.models[pipeline.detector].priority
        return route_of(name, pipeline.detector, crops, costs.solo, deadline_s, priority)

    def _clients(self, fed: list[Route]) -> list[Workload]:
        """Every model must be served, so one that nothing is known to call is called now and then."""
        config, clients = self._config, []
        used = {route.name for route in fed} | {name for each in config.pipelines.values() for name in each.models}
        for name in (*config.models, *config.pipelines):
            model, given = config.models.get(name), self._given.rate.of(name)
            least = model.min_rate if model and name not in self._megapixels else None
            if given == 0 or not (given or least or name not in used):
                continue
            client = self._costs.workload(self._route(name), 0.0, None, None)
            seldom = float(f"{usual.CALLED_SHARE / lone_s(client.route, self._costs.solo):.1g}")
            rate = max(_LEAST_RATE, given or least or min(usual.CALLS_PER_S, seldom))
            text = f"Clients send {rate:g} a second, evenly" + ", which is its min_rate" * bool(least and not given)
            self.log.note(text, name, "--rate", given=given is not None)
            clients.append(replace(client, tables=(f"{'models' if model else 'pipelines'}.{name}",), per_second=rate))
        return clients
