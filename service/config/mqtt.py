"""The table of the broker to which the cameras' events go."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from engines.core.plan import Record
from service.config.fields import UserPath

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_EXAMPLE = "Write it as mqtt://HOST, or mqtts://HOST for TLS, with :PORT if that is not the usual one"

_Text = Annotated[str, Field(min_length=1, max_length=1000)]


class MqttConfig(Record):
    url: str
    user: _Text | None = None
    password: SecretStr | None = None
    password_file: UserPath | None = None
    ca_file: UserPath | None = None  # by default the system's authorities
    cert_file: UserPath | None = None
    key_file: UserPath | None = None  # by default in cert_file
    topic_prefix: _Text = "abreast"
    client_id: _Text | None = None
    qos: Literal[0, 1] = 1

    @field_validator("url")
    @classmethod
    def _names_a_broker(cls, url: str) -> str:
        """It repeats nothing of a faulty URL, which may hold a password."""
        if "@" in url:
            raise ValueError("it holds a user or a password. Give those in the keys user and password or password_file")
        try:
            parts = urlsplit(url)
            is_address = parts.scheme in _PORTS and (parts.hostname or "").encode("idna") and parts.port != 0
        except ValueError:
            is_address = False
        if not is_address or " " in url or not url.isprintable():
            raise ValueError(f"that is not a broker's address. {_EXAMPLE}")
        if parts.path.strip("/") or parts.query or parts.fragment:
            raise ValueError("nothing may follow the host and port. For other topics, set topic_prefix")
        return url

    @field_validator("topic_prefix")
    @classmethod
    def _fits_a_topic(cls, prefix: str) -> str:
        if "+" in prefix or "#" in prefix or prefix[0] == "$" or prefix[-1] == "/" or not prefix.isprintable():
            raise ValueError("it cannot hold + or #, begin with $ or end with /. Write it as site/north")
        return prefix

    @model_validator(mode="after")
    def _keys_agree(self) -> "MqttConfig":
        if self.password is not None and self.password_file is not None:
            raise ValueError("password and password_file are both set. Keep one")
        if self.user is None and (self.password is not None or self.password_file is not None):
            raise ValueError("a password needs a user. Add one")
        if not self.uses_tls and (self.ca_file or self.cert_file or self.key_file):
            raise ValueError("certificates are set, and mqtt:// does not use TLS. Begin url with mqtts://")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs its certificate. Add cert_file")
        return self

    @property
    def uses_tls(self) -> bool:
        return urlsplit(self.url).scheme == "mqtts"

    @property
    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or _PORTS[parts.scheme]
