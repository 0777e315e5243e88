"""A request of several jobs: a model's segments one after another, and a pipeline's crops behind its detector."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from typing import Any

import orjson

from engines.core.payloads import Detections, Options
from service.lanes.handles import Handle, crops_of, keeping_pixels, kept_frame, pack_options, room_for, unpack_options
from service.lanes.messages import SegmentRoute
from service.models.served import CropStage, Served, ServedModel
from service.runtime.budget import MemoryClaim
from service.runtime.crops import Crops, choose_crops, reply_with_crops
from service.runtime.dispatcher import Dispatcher, too_late
from service.runtime.errors import RequestError, as_request_error
from service.runtime.records import JobRecord, RequestRecord

log = logging.getLogger("abreast")

# Takes the reply's detections, which it may add keys to. Gives the models to skip, by the index of a detection.
CropChooser = Callable[[list[dict[str, Any]]], Mapping[int, Collection[str]]]
_OnEnd = Callable[[JobRecord], None]


class StageRunner:
    """Settles the request's record once every job has ended, or one has failed."""

    def __init__(
        self, dispatcher: Dispatcher, served: Served, record: RequestRecord, pixels: int, chooser: CropChooser | None
    ) -> None:
        """`pixels` is the image's number of them. Raises where there is no memory for what the lanes pass on."""
        assert record.memory is not None
        self.dispatcher = dispatcher
        self.record = record
        self.memory: MemoryClaim = record.memory
        self._served = served
        self._chooser = chooser
        self._jobs: list[JobRecord] = []
        self._reply: dict[str, Any] = {}
        self._unended = 0  # jobs of crops
        record.jobs = self._jobs
        first = self.first = self.new_job(served.first.name, served.first.key, record.handle, record.options)
        first.is_first, first.stages, first.chain, first.source = True, served.stages, served.name, record.source
        first.megapixels, first.image_format = record.megapixels, record.image_format
        if served.crops and first.handle[0] == "image":
            first.handle = keeping_pixels(first.handle, self.memory.reserve(3 * pixels))
        SegmentChain(self, served.first, 0, first, self._first_model_ended)

    def start(self) -> None:
        """A refusal settles the record at once."""
        self.dispatcher.submit(self.first)
        if self.first.error is not None:
            self.end(self.first.error)

    def new_job(self, model: str, key: str, handle: Handle, options: bytes) -> JobRecord:
        record = self.record
        job = JobRecord(model, record.arrived, record.deadline, record.priority, key)
        job.handle, job.options, job.as_json, job.memory = handle, options, record.as_json, self.memory
        job.is_first = False
        self._jobs.append(job)
        return job

    def _first_model_ended(self, job: JobRecord) -> None:
        record = self.record
        record.result, record.json = job.result, job.json
        if job.error is not None or not self._served.crops:
            self.end(job.error)
            return
        skips: Mapping[int, Collection[str]] = {}
        if record.as_json:
            self._reply = orjson.loads(job.json)
            detections, image = self._reply["detections"], self._reply["image"]
            skips = self._chooser(detections) if self._chooser is not None else skips
            boxes, class_ids = [each["box"] for each in detections], [each["class_id"] for each in detections]
            size = image["width"], image["height"]
        else:
            found = job.result
            assert isinstance(found, Detections)
            boxes = found.boxes.astype(float).round(2).tolist()  # as in JSON, so that each protocol has the same crops
            class_ids, size = found.class_ids.tolist(), (found.width, found.height)
        record.crops = [choose_crops(stage, boxes, class_ids, size, skips) for stage in self._served.crops]
        frame = self.first.handle
        if frame[0] == "image":
            frame = kept_frame(frame[2], size[0], size[1])
        for stage, crops in zip(self._served.crops, record.crops, strict=True):
            self._send_crops(stage, crops, frame)
        if not self._unended:
            self.end(None)

    def _send_crops(self, stage: CropStage, crops: Crops, frame: Handle) -> None:
        model, options, start = stage.model, _options_for_crops(self.record.options), 0
        for placed in self.dispatcher.release(self.first.id, stage.stage, len(crops.boxes), None):
            end = start + placed.inputs
            job = self.new_job(model.name, model.key, crops_of(frame, crops.boxes[start:end]), options)
            on_end = partial(self._crops_ended, crops, crops.detections[start:end])
            SegmentChain(self, model, stage.stage, job, on_end)
            self.dispatcher.send(job, placed)
            self._unended, start = self._unended + 1, end

    def _crops_ended(self, crops: Crops, detections: list[int], job: JobRecord) -> None:
        self._unended -= 1
        if job.error is None:
            crops.answers.update(zip(detections, job.answers, strict=True))
        elif job.error.code != "deadline_missed":  # else they are left out, and the reply says so
            self.end(job.error)
        if not self._unended:
            self.end(None)

    def end(self, error: RequestError | None) -> None:
        record, jobs = self.record, self._jobs
        if record.is_settled:
            return
        # A copy: once raised, a job's own would be part of a cycle that keeps the body until a collection.
        record.error, record.is_settled = error and RequestError(*error.args), True
        self.dispatcher.end_request(self.first.id, jobs)
        record.device = self.first.device
        if error is None:
            record.prepare_s = sum([job.prepare_s or 0.0 for job in jobs])
            record.run_s = sum([job.run_s or 0.0 for job in jobs])
            record.finish_s = sum([job.finish_s or 0.0 for job in jobs])
            if self._reply:
                record.json = reply_with_crops(self._reply, record.crops)
        if record.on_settled is None:
            return
        if error is None:
            record.on_settled()
        else:  # later, since the budget or the sender itself may be in the middle of a change
            asyncio.get_running_loop().call_soon(record.on_settled)


class SegmentChain:
    """One job's inputs through the later segments of its model, if it has any on the lane that the job is given."""

    def __init__(
        self,
        request: StageRunner,
        model: ServedModel,
        stage: int,
        job: JobRecord,
        on_end: _OnEnd,
    ) -> None:
        self._request, self._model, self._stage, self._on_end = request, model, stage, on_end
        self._first = self._job = job
        self._next = 0  # of the model's later segments
        self._parked: JobRecord | None = None  # the DLA's last job, while its lane keeps the slot for the next
        self._restarts = 0  # of that lane by then
        if model.segments:
            job.route = SegmentRoute(0, self._room_for_inputs(0))
        job.on_settled = self._job_settled

    def _job_settled(self) -> None:
        request, job = self._request, self._job
        job.on_settled = None
        goes_on = job.error is None and job.result is None and not job.json and not job.answers
        if goes_on and job.device == self._first.device:
            self._parked, self._restarts = job, request.dispatcher.restarts_of(job.device)
        try:
            if goes_on and not request.record.is_settled:
                try:
                    self._send_next(job)
                    return
                except RequestError as error:
                    job.error = error
            if not request.record.is_settled:
                self._on_end(job)
        except Exception as error:  # the dispatcher is the caller, and it is the request's sender who must hear of it
            if not isinstance(error, RequestError):
                log.exception("A request failed between two of its jobs")
            request.end(as_request_error(error))
        if self._parked is not None:
            request.dispatcher.drop_parked(self._parked)

    def _send_next(self, before: JobRecord) -> None:
        request, model, parked, index = self._request, self._model, self._parked, self._next
        assert parked is not None and before.route is not None
        dispatcher, handle = request.dispatcher, before.route.hands_over
        segment = model.segments[index] if index < len(model.segments) else None
        self._next += 1
        if segment is not None and segment.on_gpu:
            job = request.new_job(segment.name, segment.key, handle, parked.options)
            job.route = SegmentRoute(0, room_for(segment.outputs, request.memory.reserve), True)
            device = None
        else:
            dispatcher.require_same_process(parked.device, self._restarts)
            job = request.new_job(segment.name if segment else model.name, model.key, handle, parked.options)
            job.route = SegmentRoute(parked.id, self._room_for_inputs(index + 1))
            device = parked.device
        if segment is None:  # the GPU had the last one, and the result is made where the rest of the outputs are
            placed = [dispatcher.without_device(parked.device)]
        else:
            placed = dispatcher.release(request.first.id, self._stage + 1 + index, 1, device)
        if not placed:
            raise too_late(job)
        self._job, self._parked = job, parked if device is None else None
        job.on_settled = self._job_settled
        dispatcher.send(job, placed[0])

    def _room_for_inputs(self, index: int) -> Handle:
        """Of that later segment, if it is on the GPU."""
        segments = self._model.segments
        on_gpu = index < len(segments) and segments[index].on_gpu
        return room_for(segments[index].inputs, self._request.memory.reserve) if on_gpu else ()


@lru_cache(maxsize=64)
def _options_for_crops(packed: bytes) -> bytes:
    """A request's other settings are its detector's."""
    options = unpack_options(packed)
    return pack_options(Options(top_k=options.top_k, max_candidates=options.max_candidates))
