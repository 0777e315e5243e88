"""A plan as plain data: what `--json` prints, and all that is said of it."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Literal

from service.common.percentiles import nearest_rank
from service.common.progress import ShareProgress
from service.config.schema import Config
from service.models.profiles import Part, Profile
from service.tools.planning.assumptions import Assumption, GivenFigures
from service.tools.planning.inputs import mismatch
from service.tools.planning.search import CameraSearch, Resource, Shortage
from service.tools.planning.site import Site
from service.tools.planning.survey import survey

MOST_CAMERAS = 256
_FULL = 0.8  # of a device's time
_MOST_NAMED = 3


class Bottleneck(Part):
    """What runs out first."""

    resource: Resource
    device: str | None
    cameras: int  # with so many
    unserved: tuple[str, ...]  # tables of the configuration


class Usage(Part):
    cameras: int
    devices: dict[str, float]  # shares of the time
    cores: dict[str, float]  # that are busy, by what they do
    front: float  # the share of its one thread


class DeadlineRow(Part):
    tables: tuple[str, ...]
    model: str
    per_second: float  # of each camera, or of all clients
    deadline_ms: float
    p99_ms: float | None  # None where the configuration does not hold with `deadline_cameras`
    suggested_ms: float


class CameraPlan(Part):
    version: Literal[1] = 1
    simulated: Literal[True] = True
    profiled: datetime
    headline: str
    findings: tuple[str, ...]
    cautions: tuple[str, ...]
    fits: bool
    cameras: int  # in the configuration
    most_cameras: int
    more_cameras: int  # negative where some must go
    bottleneck: Bottleneck | None  # None where the most that are tried fit
    cpu_cores: int
    usage: tuple[Usage, ...]  # with the configured cameras if they fit, and with the most
    deadline_cameras: int  # the number for which the deadlines are suggested
    deadlines: tuple[DeadlineRow, ...]
    assumptions: tuple[Assumption, ...]


def plan_cameras(
    config: Config, profile: Profile, given: GivenFigures, progress: ShareProgress = lambda done, doing: None
) -> CameraPlan:
    """The profile must be the configuration's."""
    site, assumptions = survey(config, profile, given)
    search, cameras = CameraSearch(site), len(site.configured)
    progress(0.0, "simulating more and more cameras")
    limit = max(MOST_CAMERAS, cameras)
    most, too_many = search.bounds(limit)
    progress(0.6, "finding what runs out")
    failing = too_many if search.holds(most) else 0
    shortage = search.shortage(failing) if most < limit else None
    fits = cameras <= most and failing > 0
    progress(0.75, "finding deadlines")
    holding, deadline_cameras = search, min(cameras or most, most)
    if not fits or not most:
        ample = search.with_ample_deadlines()
        if (more := ample.bounds(max(1, cameras))[0]) > most:
            holding, deadline_cameras = ample, more
    deadlines_s = holding.short_deadlines_s(deadline_cameras) if deadline_cameras else {}
    findings = [_shortage_sentence(site, failing, shortage)] if shortage else []
    if shortage and shortage.device and most and search.trial(most).busy[shortage.device] * failing / most < _FULL:
        findings.append("It is not full: requests that come together wait too long for their deadlines.")
    if holding is not search:
        findings.append(f"With the suggested deadlines, there is room for {count_of(deadline_cameras)}.")
    elif not fits or not most:
        findings.append("Longer deadlines do not help.")
    elif most > cameras and len(set(site.configured)) > 1:
        findings.append(f"Further cameras are like {given.like or 'the configured ones, in turn'}.")
    return CameraPlan(
        profiled=profile.created,
        headline=_headline(cameras, most, fits=fits, at_least=shortage is None),
        findings=tuple(findings),
        cautions=(*_cautions(profile), *mismatch(config, profile).unchecked),
        fits=fits,
        cameras=cameras,
        most_cameras=most,
        more_cameras=most - cameras,
        bottleneck=shortage and _bottleneck(site, failing, shortage),
        cpu_cores=site.cores,
        usage=tuple(_usage(search, count) for count in sorted({min(cameras, most), most} - {0})),
        deadline_cameras=deadline_cameras,
        deadlines=tuple(_deadline_rows(search, deadline_cameras, deadlines_s)),
        assumptions=assumptions,
    )


def some_of(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED:
        return f"{', '.join(names[: _MOST_NAMED - 1])} and others"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def count_of(cameras: int) -> str:
    return f"{cameras} camera{'s' * (cameras != 1)}"


def _headline(cameras: int, most: int, *, fits: bool, at_least: bool) -> str:
    bound = "at least " * at_least
    if not most:
        return "No camera fits"
    if not cameras:
        return f"There is room for {bound}{count_of(most)}"
    if not fits:
        return f"{count_of(cameras)} do not fit: there is room for {most}"
    opening = f"{count_of(cameras)} fit{'s' * (cameras == 1)}"
    return f"{opening}, with room for {bound}{most - cameras} more" if most > cameras else f"{opening}, and no more"


def _tables(site: Site, shortage: Shortage) -> tuple[str, ...]:
    return tuple(table for index in shortage.workloads for table in site.workloads[index].tables)


def _bottleneck(site: Site, cameras: int, shortage: Shortage) -> Bottleneck:
    unserved = _tables(site, shortage)
    return Bottleneck(resource=shortage.resource, device=shortage.device, cameras=cameras, unserved=unserved)


def _shortage_sentence(site: Site, cameras: int, shortage: Shortage) -> str:
    names = some_of([table.partition(".")[2] for table in _tables(site, shortage)])
    if not site.configured and any(site.workloads[index].source for index in shortage.workloads):
        names = "the cameras"
    opening = f"With {count_of(cameras)}" if cameras else "Even with no camera"
    unserved = f", and {names} cannot be served in time" if names else ""
    match shortage:
        case Shortage("decoder"):
            return f"One CPU core cannot decode a stream of {names}. Use a smaller or slower stream."
        case Shortage("deadline"):
            return f"The deadline of {names} is too short even with nothing else running."
        case Shortage("front"):
            return f"{opening}, the front's one thread runs out. Lower the cameras' fps."
        case Shortage("turns"):
            return f"{opening}, time runs out: the policy turns runs one device at a time{unserved}."
        case Shortage("dram"):
            return f"{opening}, DRAM bandwidth runs out: the devices slow or hold back each other{unserved}."
        case Shortage("cpu", None):
            cores = site.busy_cores(cameras)
            largest = {"decoding": "decoding", "lanes": "the lanes' work", "front": "the front"}[
                max(cores, key=cores.__getitem__)
            ]
            cause = "a lane cannot prepare its frames fast enough" if names else f"the largest share goes to {largest}"
            return f"{opening}, the CPU's cores run out: {cause}{unserved}."
    device = {"dla": f"the DLA core {shortage.device}", "gpu": "the GPU"}.get(shortage.resource)
    return f"{opening}, {device or f'the CPU lane {shortage.device}'} runs out{unserved}."


def _usage(search: CameraSearch, cameras: int) -> Usage:
    site = search.site
    return Usage(
        cameras=cameras,
        devices={device: round(share, 3) for device, share in sorted(search.trial(cameras).busy.items())},
        cores={work: round(cores, 2) for work, cores in site.busy_cores(cameras).items()},
        front=round(site.front_share(cameras), 3),
    )


def _deadline_rows(search: CameraSearch, cameras: int, deadlines_s: dict[int, float]) -> Iterator[DeadlineRow]:
    ages_s = search.trial(cameras).ages_s if deadlines_s and search.holds(cameras) else {}
    for index, suggested_s in deadlines_s.items():
        workload = search.site.workloads[index]
        yield DeadlineRow(
            tables=workload.tables,
            model=workload.route.name,
            per_second=workload.per_second,
            deadline_ms=round(1000 * workload.route.deadline_s, 3),
            p99_ms=round(1000 * nearest_rank(ages_s[index], 99), 1) if ages_s.get(index) else None,
            suggested_ms=round(1000 * suggested_s, 3),
        )


def _cautions(profile: Profile) -> Iterator[str]:
    if stand_ins := sorted({entry.device for entry in profile.replicas if entry.stand_in}):
        yield f"The profile is of stand-ins for {', '.join(stand_ins)}, so this says nothing about the real devices."
    if any(entry.alone.mean_ms.is_wide for entry in profile.replicas):
        yield "The profile's times are noisy. Run `abreast profile` for longer, on an idle board."
    if profile.was_throttled:
        yield "Heat or current lowered a clock during the profile."
