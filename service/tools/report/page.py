"""The report as one HTML file that needs nothing else."""

from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined

from service.admission.interface import POLICIES
from service.tools.planning import display
from service.tools.report import charts, words
from service.tools.report.capacity import ON_TIME
from service.tools.report.content import Report
from service.tools.report.evidence import LEAST_RUNS, verdict, was_throttled
from service.tools.report.server import LIVE_NOISE, is_telling


def render_page(report: Report) -> str:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    writers = (words.number, words.setting, words.percent, words.factor, words.span, words.factor_span, words.listed)
    templates.filters.update(
        {writer.__name__: writer for writer in (*writers, words.duration, words.bandwidth, words.counted, verdict)}
    )
    templates.tests.update(telling=is_telling)
    templates.globals.update(least_runs=LEAST_RUNS)  # macros see no other variables
    return templates.get_template("page.html").render(
        **dict(report),
        charts=charts,
        plan_display=display,
        abreast_version=version("abreast"),
        policies=POLICIES,
        on_time=ON_TIME,
        was_throttled=was_throttled,
        live_noise=LIVE_NOISE,
    )
