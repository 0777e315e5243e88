"""A matplotlib figure as inline SVG that takes its colours and its font from the page."""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from xml.etree import ElementTree

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Keys only: each becomes the CSS variable of its name, so that one drawing serves light, dark and print.
COLOURS = {
    name: f"#0100{index:02x}"
    for index, name in enumerate(("ink", "muted", "line", "card", "calm", "hot", "cool", "green", "plum"))
}
WIDTH_INCHES = 4.6
LONGEST_NAME = 24

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "abreast",
    "font.size": 10,
    "text.parse_math": False,
    "text.color": COLOURS["muted"],
    "axes.labelcolor": COLOURS["muted"],
    "axes.edgecolor": COLOURS["line"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": COLOURS["line"],
    "xtick.color": COLOURS["muted"],
    "ytick.color": COLOURS["muted"],
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 5,
    "ytick.major.pad": 5,
}
_SVG = "{http://www.w3.org/2000/svg}"
_XLINK_HREF = "{http://www.w3.org/1999/xlink}href"


class Drawing:
    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self._names: dict[str, str] = {}

    def name(self, text: str, longest: int = LONGEST_NAME) -> str:
        """Stands for a user's text until the SVG is written, since matplotlib's font lacks most scripts."""
        token = f"[name {len(self._names)}]"
        self._names[token] = text if len(text) <= longest else f"{text[: longest - 1]}\N{HORIZONTAL ELLIPSIS}"
        return token

    def inline(self, key: str, description: str) -> Markup:
        """`key` must be unique in the page, where all charts share one space of ids."""
        written = io.BytesIO()
        figure = self.axes.figure
        assert isinstance(figure, Figure)
        figure.savefig(written, format="svg", transparent=True)
        root = ElementTree.fromstring(written.getvalue())
        used = set(re.findall(r'(?:url\(|href=")#([\w-]+)', written.getvalue().decode()))
        for parent in list(root.iter()):
            parent[:] = [child for child in parent if child.tag not in (f"{_SVG}metadata", f"{_SVG}style")]
        for element in root.iter():
            _adapt(element, key, used, self._names)
        root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": description, "class": "chart"}
        return Markup(ElementTree.tostring(root, encoding="unicode"))


@contextmanager
def drawing(height_inches: float, *, left_inches: float) -> Iterator[Drawing]:
    """Margins are fixed, because the browser's font decides how wide a text is. The user's matplotlibrc is ignored."""
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(WIDTH_INCHES, height_inches))
        figure.subplots_adjust(left_inches / WIDTH_INCHES, 0.52 / height_inches, 0.96, 1 - 0.12 / height_inches)
        yield Drawing(figure.add_subplot())


def _adapt(element: ElementTree.Element, key: str, used: set[str], names: Mapping[str, str]) -> None:
    element.tag = element.tag.removeprefix(_SVG)
    element.tail = None
    attributes = element.attrib
    if (identifier := attributes.pop("id", None)) in used:
        attributes["id"] = f"{key}-{identifier}"
    elif identifier == "cut":
        attributes["class"] = identifier
    if target := attributes.pop(_XLINK_HREF, None):
        attributes["href"] = f"#{key}-{target[1:]}"
    if "clip-path" in attributes:
        attributes["clip-path"] = attributes["clip-path"].replace("url(#", f"url(#{key}-")
    if "d" in attributes:
        attributes["d"] = " ".join(re.sub(r"(\.[0-9]{2})[0-9]+", r"\1", attributes["d"]).split())
    if style := attributes.get("style"):
        style = re.sub(r"font(-family|-size)?: [^;]*;? ?", "", style)
        for name, colour in COLOURS.items():
            style = style.replace(colour, f"var(--{name})")
        attributes["style"] = style
    text = (element.text or "").strip()
    element.text = re.sub(r"\[name [0-9]+\]", lambda token: names[token[0]], text) or None
