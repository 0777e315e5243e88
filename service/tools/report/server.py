"""What a running server says of itself."""

import json

from pydantic import ValidationError

from engines.core.errors import AbreastError
from service.api.views import AdmissionCounts, Contention, LaneView, MixView, ReplicaView
from service.models.profiles import Part, Profile
from service.tools.bench.connection import NO_REPLY, Target
from service.tools.bench.load import fetch
from service.tools.report.evidence import LEAST_RUNS
from service.tools.report.figures import display_name

TIMEOUT_S = 10.0
LIVE_NOISE = 1.05  # live timings have no intervals, so a smaller slowdown counts as noise
OFTEN = 0.01  # of requests


def is_telling(mix: MixView) -> bool:
    """Whether enough runs were seen. Release 0.1.0 does not say."""
    return bool(mix.observed and mix.beside and (mix.runs is None or mix.runs >= LEAST_RUNS))


class Server(Part):
    url: str
    contention: Contention

    @property
    def labels(self) -> list[str]:
        return [f"{entry.model}@{entry.device}" for entry in self.contention.replicas]

    def name(self, entry: ReplicaView) -> str:
        return display_name(f"{entry.model}@{entry.device}", self.labels)

    def beside(self, mix: MixView) -> list[str]:
        return [display_name(label, self.labels) for label in mix.beside]

    @property
    def observed(self) -> list[tuple[ReplicaView, MixView, float]]:
        """Each replica's worst observed slowdown, the worst first."""
        worst = []
        for entry in self.contention.replicas:
            if seen := [(entry, mix, mix.observed) for mix in entry.mixes if mix.observed and is_telling(mix)]:
                worst.append(max(seen, key=lambda found: found[2]))
        return sorted(worst, key=lambda found: -found[2])

    @property
    def lanes_down(self) -> list[LaneView]:
        return [lane for lane in self.contention.lanes if lane.state != "ready"]

    @property
    def throttled(self) -> list[str]:
        return [part for part, is_throttled in self.contention.heat.throttled.items() if is_throttled]

    def total(self, count: str) -> int:
        return sum(getattr(model, count) for model in self.contention.models)

    def often(self, *outcomes: str) -> list[AdmissionCounts]:
        """The models with more than a few requests that ended in these ways."""
        models = self.contention.models
        return [model for model in models if sum(getattr(model, each) for each in outcomes) > OFTEN * model.offered]

    def differences(self, profile: Profile) -> list[str]:
        """What keeps this profile from describing this server."""
        served = dict(zip(self.labels, (entry.precision for entry in self.contention.replicas), strict=True))
        profiled = {entry.label: entry.precision for entry in profile.replicas}
        return [
            *(f"{label} is not served" for label in profiled if label not in served),
            *(f"{label} was not profiled" for label in served if label not in profiled),
            *(
                f"{label} has another precision"
                for label in served
                if profiled.get(label, served[label]) != served[label]
            ),
            *self.contention.board.changes_since(profile.board),
        ]


def ask_server(url: str) -> Server:
    target = Target(url)
    status, body = fetch(target, "/v1/contention", TIMEOUT_S)
    remedy = "Give --url the root of a ready Abreast server, such as http://127.0.0.1:8000."
    if status != 200:
        answer = body.decode(errors="replace") if status == NO_REPLY else f"status {status}"
        raise AbreastError(f"{target.url}/v1/contention gives no figures ({answer}). {remedy}")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise AbreastError(f"{target.url}/v1/contention does not answer in JSON. {remedy}") from error
    version = fields.get("version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > 1:
        raise AbreastError(f"{target.url} gives figures of version {version}, and this Abreast reads 1. Upgrade it.")
    try:
        json.dumps(fields, allow_nan=False)
        return Server(url=target.url, contention=Contention.model_validate(fields))
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"])) or "the reply"
        raise AbreastError(f"{target.url}/v1/contention is not Abreast's ({where} does not fit). {remedy}") from error
    except ValueError as error:
        raise AbreastError(f"{target.url}/v1/contention holds a figure that is not finite. {remedy}") from error
