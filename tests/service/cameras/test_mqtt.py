"""The publisher against a real broker."""

import asyncio
import logging
import subprocess
from contextlib import asynccontextmanager
from functools import wraps
from pathlib import Path

import pytest
import uvloop

from engines.core.errors import AbreastError
from service.cameras import broker_session, mqtt
from service.cameras.mqtt import MqttPublisher
from service.config.loading import read_config
from service.config.mqtt import MqttConfig
from tests.mosquitto import PASSWORD, READER, USER, free_ports, mosquitto
from tests.servers import until


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with mosquitto(tmp_path_factory.mktemp("broker")) as broker:
        (broker.folder / "password").write_text(f"{PASSWORD}\r\n", encoding="utf-8-sig")
        locking = "pkey -in client.key -aes128 -passout pass:1234 -out locked.key"
        subprocess.run(["openssl", *locking.split()], cwd=broker.folder, check=True)
        yield broker


@pytest.fixture(autouse=True)
def _nothing_goes_wrong_unseen(caplog, monkeypatch):
    monkeypatch.setattr(mqtt, "FIRST_RETRY_S", 0.02)
    caplog.set_level(logging.INFO)
    yield
    records = caplog.get_records("call")
    assert [each.getMessage() for each in records if each.levelno > logging.WARNING] == []
    assert not any(PASSWORD in each.getMessage() for each in records)


def on_a_loop(test):
    return wraps(test)(lambda **fixtures: uvloop.run(test(**fixtures)))


@asynccontextmanager
async def publishing(broker, **keys):
    table = {"url": broker.url, "user": USER, "password": PASSWORD, **keys}
    table["url"] = table["url"].format(**vars(broker), closed_port=free_ports(1)[0])
    publisher = MqttPublisher(MqttConfig.model_validate(table, context={"folder": broker.folder}))
    publisher.start()
    try:
        yield publisher
    finally:
        await publisher.stop()


TLS = {"url": "mqtts://127.0.0.1:{tls_port}", "ca_file": "ca.crt"}
MUTUAL = {**TLS, "url": "mqtts://127.0.0.1:{mutual_port}"}
CLIENT = {"cert_file": "client.crt", "key_file": "client.key"}


@pytest.mark.parametrize(
    "keys", [{}, {"qos": 0}, {"password": None, "password_file": "password"}, TLS, MUTUAL | CLIENT]
)
@on_a_loop
async def test_events_arrive_in_order_and_the_last_are_sent_before_a_stop(broker, keys, monkeypatch):
    monkeypatch.setattr(mqtt, "_FLUSH_S", 30)  # for a busy machine
    events = [b'{"frame":%d,"more":"%b"}' % (frame, b"x" * (200_000 if frame % 50 == 0 else 9)) for frame in range(150)]
    with broker.subscriber("abreast/+/events") as received:
        async with publishing(broker, **keys) as publisher:
            publisher.publish("gate", events[0])  # before there is a connection
            await until(lambda: publisher.status.published)
            for event in events[1:]:
                publisher.publish("gate", event)
        assert (publisher.status.published, publisher.status.lost, publisher.status.error) == (150, 0, None)
        await until(lambda: len(received()) == 150)
        assert received() == [("abreast/gate/events", event.decode()) for event in events]


@on_a_loop
async def test_the_status_topic_says_online_and_the_last_will_says_offline(broker):
    with broker.subscriber("site/north/#") as received:
        async with publishing(broker, topic_prefix="site/north") as publisher:
            publisher.publish("a/+#%\0ø", b"{}")
            await until(lambda: len(received()) == 2)
        await until(lambda: len(received()) == 3)
        assert received() == [
            ("site/north/status", "online"),
            ("site/north/a%2F%2B%23%25%00ø/events", "{}"),
            ("site/north/status", "offline"),
        ]
    with broker.subscriber("site/north/#") as received:
        await until(received)
        assert received() == [("site/north/status", "offline")]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"password": PASSWORD + "!"}, "refuses the user 'gate' or the password"),
        ({"user": None, "password": None}, "nobody in without a password"),
        ({"password": None, "password_file": "absent"}, "absent: No such file"),
        ({"password": None, "password_file": "rights"}, "the password alone"),
        ({"url": "mqtt://127.0.0.1:{closed_port}"}, "Nothing listens on port"),
        ({"url": "mqtt://127.0.0.1:{tls_port}"}, "write mqtts://"),
        (TLS | {"url": "mqtts://127.0.0.1:{port}"}, "write mqtt://"),
        (TLS | {"ca_file": None}, "Set mqtt.ca_file"),
        (TLS | {"ca_file": "other.crt"}, "Set mqtt.ca_file"),
        (TLS | {"ca_file": "absent"}, "absent: No such file"),
        (TLS | {"ca_file": "rights"}, "holds no certificate"),
        (TLS | {"url": "mqtts://localhost:{tls_port}"}, "use a name that the certificate has"),
        (MUTUAL, "wants a certificate"),
        (MUTUAL | {"cert_file": "other.crt", "key_file": "other.key"}, "mqtt.cert_file"),
        (MUTUAL | CLIENT | {"key_file": "other.key"}, "its own key"),
        (MUTUAL | CLIENT | {"key_file": "locked.key"}, "is encrypted"),
    ],
)
@on_a_loop
async def test_what_keeps_it_from_the_broker_is_named(broker, keys, words, caplog):
    async with publishing(broker, **keys) as publisher:
        await until(lambda: publisher.status.error)
        status = publisher.status
    assert words in status.error and status.error in caplog.text
    assert not status.connected and PASSWORD not in f"{status} {publisher.config}"


@on_a_loop
async def test_events_that_the_broker_refuses_are_counted_and_logged_once(broker, caplog):
    async with publishing(broker, user=READER) as publisher:
        for _ in range(3):
            publisher.publish("gate", b"{}")
        await until(lambda: publisher.status.lost == 3)
        assert publisher.status.published == 0
    assert caplog.text.count("refuses events: Not authorized") == 1


@on_a_loop
async def test_an_event_too_large_for_the_broker_is_lost_alone(broker):
    async with publishing(broker) as publisher:
        await until(lambda: publisher.status.connected)
        publisher.publish("gate", b"x" * 1_100_000)
        publisher.publish("gate", b"{}")
        await until(lambda: not publisher.status.waiting)
        assert (publisher.status.published, publisher.status.lost) == (1, 1)


@on_a_loop
async def test_a_stalled_broker_loses_the_oldest_events_and_gets_the_newest_when_it_wakes(broker, monkeypatch):
    monkeypatch.setattr(mqtt, "MOST_EVENTS", 50)
    with broker.subscriber("abreast/+/events") as received:
        async with publishing(broker) as publisher:
            await until(lambda: publisher.status.connected)
            with broker.frozen():
                for frame in range(1000):
                    publisher.publish("gate", b"%d" % frame)
                kept = publisher.status.waiting
                assert 50 < kept <= 50 + 64 and publisher.status.lost == 1000 - kept
            await until(lambda: len(received()) == kept == publisher.status.published)
            assert [int(frame) for _, frame in received()] == [*range(kept - 50), *range(950, 1000)]


@on_a_loop
async def test_it_returns_to_a_broker_that_died_and_leaves_no_file_open(broker):
    def open_sockets():
        return sum(path.is_socket() for path in Path("/proc/self/fd").iterdir())

    before = open_sockets()
    async with publishing(broker) as publisher:
        await until(lambda: publisher.status.connected)
        with broker.frozen():
            publisher.publish("gate", b"unconfirmed")
            broker.kill()
        await until(lambda: "Nothing listens" in (publisher.status.error or ""))
        publisher.publish("gate", b"kept")
        broker.start()
        await until(lambda: publisher.status.published)
        assert (publisher.status.lost, publisher.status.error) == (1, None)
    assert open_sockets() <= before


@on_a_loop
async def test_a_stalled_broker_does_not_hold_up_a_stop(broker, monkeypatch):
    monkeypatch.setattr(mqtt, "_FLUSH_S", 0.05)
    async with publishing(broker) as publisher:
        await until(lambda: publisher.status.connected)
        with broker.frozen():
            publisher.publish("gate", b"{}")
            await publisher.stop()
    assert (publisher.status.connected, publisher.status.lost) == (False, 1)


@asynccontextmanager
async def answering(answer):
    """A server that gives `answer(request)` to a connection's first bytes, and then only listens."""

    class Answering(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            if data[0] == 0x10:  # CONNECT
                self.transport.write(answer(data))

    server = await asyncio.get_running_loop().create_server(Answering, "127.0.0.1", 0)
    yield f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    server.close()


@pytest.mark.parametrize(
    "answer", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n" + 99 * b"x", b"\x20\x03\x00\x07\xff"], ids=len
)
@on_a_loop
async def test_a_port_of_something_else_is_named(broker, answer, monkeypatch):
    monkeypatch.setattr(broker_session, "ANSWER_WITHIN_S", 0.1)
    async with answering(lambda _: answer) as url, publishing(broker, url=url) as publisher:
        await until(lambda: publisher.status.error)
        assert "does not answer in plain MQTT" in publisher.status.error


@on_a_loop
async def test_a_broker_that_has_only_version_3_is_served(broker):
    def answer(request):  # MQTT 3.1.1, section 3.1.2.2
        return b"\x20\x02\x00\x00" if b"MQTT\x04" in request else b"\x20\x02\x00\x01"

    async with answering(answer) as url, publishing(broker, url=url) as publisher:
        await until(lambda: publisher.status.connected)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ('[mqtt]\nurl = "mqtt://gate:7741@host"', "in the keys user and password"),
        ('[mqtt]\nurl = ["mqtt://gate:7741@host"]', "url"),
        ('mqtt = "mqtt://gate:7741@host"', "mqtt"),
        ('[mqtt]\nurl = "mqtt://host"\nuser = "gate"\npassword = 7741', "password"),
        ('[mqtt]\nurl = "mqtt://host"\npassword = "7741"', "needs a user"),
        ('[mqtt]\nurl = "mqtt://host"\nuser = "a"\npassword = "7741"\npassword_file = "b"', "Keep one"),
        ('[mqtt]\nurl = "host"', "Write it as mqtt://HOST"),
        ('[mqtt]\nurl = "mqtt://"', "Write it as mqtt://HOST"),
        ('[mqtt]\nurl = "mqtt://a..b"', "Write it as mqtt://HOST"),
        ('[mqtt]\nurl = "mqtt://host:77410"', "Write it as mqtt://HOST"),
        ('[mqtt]\nurl = "mqtt://host/?password=7741"', "set topic_prefix"),
        ('[mqtt]\nurl = "mqtt://host"\nca_file = "ca.crt"', "Begin url with mqtts://"),
        ('[mqtt]\nurl = "mqtts://host"\nkey_file = "key"', "Add cert_file"),
        ('[mqtt]\nurl = "mqtt://host"\ntopic_prefix = "site/#"', "cannot hold"),
    ],
)
def test_a_faulty_table_is_explained_without_its_password(tmp_path, table, words):
    (path := tmp_path / "abreast.toml").write_text(table)
    with pytest.raises(AbreastError) as raised:
        read_config(path)
    message = str(raised.value).removeprefix(str(path))
    assert words in message and "7741" not in message
