"""The table of the broker to which the cameras' events go."""

from engines.core.plan import Record


class MqttConfig(Record):
    url: str
