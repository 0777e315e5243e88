"""A job inside a lane, and what a host thread does for it before and after its run."""

from typing import Any

from engines.core.engine import Slot
from engines.core.payloads import Options
from service.lanes.handles import SharedPayloads, input_count, unpack_options
from service.lanes.messages import Answer, SubmitJob
from service.lanes.models import LoadedModel


class WorkItem:
    """It has a slot for each input. Those of a model with segments pass from one segment's job to the next."""

    granted: bool = False
    in_hand: bool = False  # a host thread is preparing or loading it
    dropped: bool = False
    is_prepared: bool = False
    is_resumed: bool = False
    is_parked: bool = False  # it has ended, and keeps its slot for the next segment
    prepare_s: float = 0.0

    def __init__(self, job: SubmitJob, model: LoadedModel) -> None:
        self.job, self.model = job, model
        self.options: Options = unpack_options(job.options)
        self.permitted: bool = job.is_permitted
        self.urgency: tuple[float, ...] = job.priority, job.deadline, job.id
        self.rank: tuple[float, ...] = self.urgency  # granted jobs first, in the order of their grants
        self.inputs: int = input_count(job.payload)
        self.is_crops: bool = job.payload[:1] == ("crops",)
        route = job.route
        self.is_later_stage: bool = self.is_crops or (route is not None and (route.is_part or bool(route.resumes)))
        self.prepared: list[Any] = []
        self.slots: list[Slot] = []

    @property
    def is_loaded(self) -> bool:
        return self.is_prepared and bool(self.slots) and not self.in_hand

    @property
    def has_later_segment(self) -> bool:
        """On the DLA or the GPU."""
        return self.model.last_segment > 0 and self.slots[0].segment < self.model.last_segment

    def resume(self, parked: "WorkItem") -> None:
        self.prepared, self.slots, parked.slots = parked.prepared, parked.slots, []
        self.is_crops, self.is_resumed = parked.is_crops, True

    def prepare(self, memory: SharedPayloads) -> bool:
        """Decodes it or, for a later segment, runs the CPU's part before that. False if no run is left for it."""
        processor = self.model.processor
        if not self.is_resumed:
            self.prepared = [processor.prepare(payload) for payload in memory.read(self.job.payload)]
            return True
        if self.job.payload:
            processor.take_back(self.prepared[0], self.slots[0], memory.read_tensors(self.job.payload))
        if not self.has_later_segment:
            return False
        processor.advance(self.prepared[0], self.slots[0])
        return True

    def load(self) -> None:
        if not self.is_resumed:
            for index, slot in enumerate(self.slots):
                self.model.processor.load(self.prepared[index], slot, self.options)

    def finish(self, memory: SharedPayloads) -> Answer | list[Answer] | None:
        """What `Done` carries."""
        model, route, options = self.model, self.job.route, self.options
        if self.has_later_segment:
            if route is not None and route.hands_over:
                memory.write_tensors(route.hands_over, model.processor.hand_over(self.prepared[0], self.slots[0]))
            return None
        if route is not None and route.is_part:
            outputs: Any = model.processor.finish(self.prepared[0], self.slots[0], options)
            memory.write_tensors(route.hands_over, outputs)
            return None
        finish: Any = model.reply if self.job.as_json else model.processor.finish
        if self.is_crops:
            return [finish(self.prepared[index], slot, options) for index, slot in enumerate(self.slots)]
        answer: Answer = finish(self.prepared[0], self.slots[0], options)
        return answer
