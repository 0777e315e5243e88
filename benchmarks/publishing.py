"""What publishing an event over MQTT costs the front, at 500 events a second, with mosquitto on loopback.

python -m benchmarks.publishing
"""

import asyncio
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.common import machine
from service.cameras.mqtt import MqttPublisher
from service.config.mqtt import MqttConfig
from tests.mosquitto import PASSWORD, USER, mosquitto
from tests.servers import until

EVENTS, PERIOD_S = 1000, 0.002
EVENT = bytes(2000)  # about ten detections with their crops' classes


async def microseconds_an_event(publish) -> float:
    began = time.thread_time()
    for _ in range(EVENTS):
        publish("gate", EVENT)
        await asyncio.sleep(PERIOD_S)
    return 1e6 * (time.thread_time() - began) / EVENTS


async def measure(name: str, **keys) -> None:
    publisher = MqttPublisher(MqttConfig(user=USER, password=PASSWORD, **keys))
    publisher.start()
    await until(lambda: publisher.status.connected)
    cost = await microseconds_an_event(publisher.publish) - await microseconds_an_event(lambda *_: None)
    await publisher.stop()
    print(f"{name}: {cost:.0f} us of CPU an event; {publisher.status.published} of {EVENTS} published")


def main() -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as folder, mosquitto(Path(folder)) as broker:
        uvloop.run(measure("qos 0", url=broker.url, qos=0))
        uvloop.run(measure("qos 1", url=broker.url))
        uvloop.run(measure("qos 1, TLS", url=f"mqtts://127.0.0.1:{broker.tls_port}", ca_file=Path(folder) / "ca.crt"))


if __name__ == "__main__":
    main()
