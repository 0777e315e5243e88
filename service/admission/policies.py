"""The policies: each is a way to admit, a way to dispatch, and an attitude to devices that run at once."""

from typing import NamedTuple

from service.admission.admission_control import AdmissionControl
from service.admission.admitter import Admitter
from service.admission.dispatch_control import DispatchControl, Granter
from service.admission.fifo import FifoAdmission, FifoDispatch
from service.admission.interface import Overlap, Policy


class SchedulingPolicy(NamedTuple):
    admitter: type[Admitter]
    granter: type[Granter]
    overlap: Overlap


SCHEDULING_POLICIES: dict[Policy, SchedulingPolicy] = {
    "contention": SchedulingPolicy(AdmissionControl, DispatchControl, "predicted"),
    "deadline": SchedulingPolicy(AdmissionControl, DispatchControl, "ignored"),
    "turns": SchedulingPolicy(AdmissionControl, DispatchControl, "forbidden"),
    "fifo": SchedulingPolicy(FifoAdmission, FifoDispatch, "ignored"),
}
