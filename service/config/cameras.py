"""A camera's table."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, PrivateAttr, SecretStr, ValidationInfo, model_validator

from engines.core.plan import AnyCase, Positive, Record
from service.config.credentials import read_password, shown, split_credentials
from service.config.fields import DeadlineMs, OneOrMany, Priority, UserPath
from service.config.validation import suggest

SourceKind = Literal["rtsp", "http", "file", "usb", "csi"]

_KINDS: dict[str, SourceKind] = {"rtsp": "rtsp", "http": "http", "https": "http", "file": "file", "csi": "csi"}
_FORMS = "Write rtsp://HOST/PATH, http(s)://HOST/PATH for MJPEG, a video file, /dev/video0 or csi://0"
_NAME = re.compile(r"\w[\w.-]{0,63}")  # it stands in a URL and in an MQTT topic
_KEYS_OF_SOME_KINDS: dict[str, tuple[SourceKind, ...]] = {
    "user": ("rtsp", "http"),
    "password": ("rtsp", "http"),
    "password_file": ("rtsp", "http"),
    "transport": ("rtsp",),
    "verify_tls": ("http",),
    "loop": ("file",),
    "capture_size": ("usb", "csi"),
}


def _text(value: object) -> object:
    if not isinstance(value, str | SecretStr):
        raise ValueError("write it as text, in quotes")
    return value


_Secret = Annotated[SecretStr, BeforeValidator(_text)]
_Pixels = Annotated[int, Field(ge=16, le=16384)]


class CameraAddress(NamedTuple):
    kind: SourceKind
    location: str  # a URL without its login, a path, or a CSI sensor's number
    user: str | None = None
    password: str | None = None

    def __repr__(self) -> str:
        return f"csi://{self.location}" if self.kind == "csi" else shown(self.location)


class CameraConfig(Record):
    url: _Secret
    user: str | None = None
    password: _Secret | None = None
    password_file: UserPath | None = None
    transport: Annotated[Literal["tcp", "udp"], AnyCase] = "tcp"
    verify_tls: bool = True
    loop: bool = False
    capture_size: tuple[_Pixels, _Pixels] | None = None
    decoder: Annotated[Literal["auto", "gstreamer", "ffmpeg"], AnyCase] = "auto"
    max_width: _Pixels | None = None
    timeout_s: Annotated[float, Field(ge=0.5, le=3600)] = 3

    model: str | None = None  # by default the first detector
    fps: Positive | None = None
    deadline_ms: DeadlineMs | None = None
    priority: Priority | None = None
    conf: Annotated[float, Field(ge=0, le=1)] | None = None
    classes: Annotated[tuple[str | int, ...], OneOrMany] = ()
    track: bool = False
    reclassify_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0

    _address: CameraAddress = PrivateAttr()

    @property
    def address(self) -> CameraAddress:
        """Two tables are equal only if this is too, so a reload sees a new password in the same file."""
        return self._address

    @model_validator(mode="after")
    def _read_address(self, info: ValidationInfo) -> "CameraConfig":
        if hasattr(self, "_address"):  # it is validated again when flags add to the file
            return self
        try:
            address = parse_address(self.url.get_secret_value(), (info.context or {}).get("folder", Path.cwd()))
        except ValueError as error:
            raise ValueError(f"url: {error}") from None
        for key, kinds in _KEYS_OF_SOME_KINDS.items():
            if address.kind not in kinds and getattr(self, key) != CameraConfig.model_fields[key].default:
                raise ValueError(f"{key} is only for {' and '.join(kinds)} sources. Leave it out")
        if address.kind == "csi" and self.decoder == "ffmpeg":
            raise ValueError("only GStreamer reads a CSI camera. Leave decoder out")
        if sum(each is not None for each in (address.password, self.password, self.password_file)) > 1:
            raise ValueError("it has more than one password. Give one of password, password_file and one in the url")
        if address.user and self.user not in (None, address.user):
            raise ValueError("user differs from the one in the url. Give it once")
        password = address.password if self.password is None else self.password.get_secret_value()
        password = read_password(self.password_file) if self.password_file else password
        if password and not (self.user or address.user):
            raise ValueError("it has a password and no user. Add user")
        self._address = address._replace(user=self.user or address.user, password=password)
        return self


def parse_address(url: str, folder: Path) -> CameraAddress:
    """Raises ValueError, which quotes nothing of the URL: a faulty one may have its password anywhere."""
    url = url.strip()
    scheme, is_url, rest = url.partition("://")
    kind = _KINDS.get(scheme.lower()) if is_url else "file"
    if kind is None or not url or not url.isprintable() or (not is_url and re.search(r"^\w+:/|:.*@", url)):
        raise ValueError(f"this is no source that Abreast reads. {_FORMS}")
    if kind == "csi":
        if not re.fullmatch("[0-9]{1,3}", rest):
            raise ValueError("a CSI camera is named by its sensor's number. Write csi://0")
        return CameraAddress(kind, rest)
    if kind == "file":
        path = Path(rest if is_url else url)
        path = folder / (path.expanduser() if path.parts[:1] == ("~",) else path)
        return CameraAddress("usb" if path.parts[1:2] == ("dev",) and "shm" not in path.parts else "file", str(path))
    location, user, password = split_credentials(f"{scheme.lower()}://{rest}")
    try:
        parts = urlsplit(location)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        has_host = False
    if not has_host:
        raise ValueError(f"its host or port is faulty. {_FORMS}")
    return CameraAddress(kind, location, user, password)


def check_cameras(cameras: Mapping[str, CameraConfig], served: Collection[str]) -> None:
    if not all(map(_NAME.fullmatch, cameras)):
        raise ValueError("cameras: a name may have up to 64 letters, digits, _, - and dots. Give one such as gate")
    for name, camera in cameras.items():
        if camera.model is not None and camera.model not in served:
            raise ValueError(f"cameras.{name}: no model is named {camera.model!r}. {suggest(camera.model, served)}")
