import logging

import pytest

from service.api.server import warn_if_exposed
from service.common.logs import TextFormatter


def test_a_users_text_cannot_start_a_line_or_steer_a_terminal():
    record = logging.makeLogRecord({"msg": "å %s", "args": ("a\nb\x1b[2J",), "fields": {"path": "/\r\u2028"}})
    record.levelname = "INFO"
    assert TextFormatter().format(record).endswith(r"å a\nb\x1b[2J path=/\r\u2028")


@pytest.mark.parametrize(
    ("address", "key", "warns"),
    [("127.0.0.1", None, False), ("::1", None, False), ("0.0.0.0", None, True), ("::", object(), False)],
)
def test_listening_beyond_loopback_without_a_key_warns(caplog, address, key, warns):
    warn_if_exposed(address, key)
    assert ("ABREAST_API_KEY" in caplog.text) == warns
