"""Reaches an MQTT broker with the configured password and certificates, or says what is in the way."""

import socket
import ssl
from typing import NoReturn

from paho.mqtt.client import Client
from paho.mqtt.reasoncodes import ReasonCode

from engines.core.errors import AbreastError
from service.config.credentials import read_password
from service.config.mqtt import MqttConfig

KEEP_ALIVE_S = 15  # the broker publishes the last will after one and a half times as long a silence
ANSWER_WITHIN_S = 5.0

_HOSTNAME_MISMATCHES = (62, 64)  # OpenSSL's codes, for a name and for an address
_OUT_OF_DATE = (9, 10)


def open_socket(client: Client, config: MqttConfig) -> None:
    """Blocks until the request to connect is sent. The files are read each time, so they may be renewed."""
    if config.user is not None:
        client.username_pw_set(config.user, _password(config))
    if config.uses_tls:
        client.tls_set_context(_tls_context(config))
    client.connect_timeout = ANSWER_WITHIN_S
    try:
        client.connect(*config.address, keepalive=KEEP_ALIVE_S)
    except OSError as error:
        raise AbreastError(_explain_failure(error, config)) from None


def explain_refusal(reason: ReasonCode, config: MqttConfig) -> str:
    if reason not in ("Not authorized", "Bad user name or password"):
        return f"The broker refuses the connection: {reason}. Its own log says why."
    if config.user is None:
        return "The broker lets nobody in without a password. Set mqtt.user, and password or password_file."
    return f"The broker refuses the user {config.user!r} or the password. Correct mqtt.user or the password."


def explain_silence(config: MqttConfig) -> str:
    """The socket was open, and no answer in MQTT came."""
    if not config.uses_tls:
        return "What listens there does not answer in plain MQTT. Check the port; if it uses TLS, write mqtts://."
    if config.cert_file is None:
        return "The broker did not answer after TLS began. If it wants a certificate, set mqtt.cert_file and key_file."
    return "The broker did not answer after TLS began. Check that it trusts mqtt.cert_file, and that this is in date."


def _explain_failure(error: OSError, config: MqttConfig) -> str:
    host, port = config.address
    if isinstance(error, socket.gaierror):
        return f"The name {host} is not known. Correct mqtt.url, or check the name server."
    if isinstance(error, ConnectionRefusedError):
        return f"Nothing listens on port {port} of {host}. Start the broker, or correct mqtt.url."
    if isinstance(error, ssl.SSLCertVerificationError):
        remedy = "Set mqtt.ca_file to the certificate of the authority that signed it"
        if error.verify_code in _HOSTNAME_MISMATCHES:
            remedy = "In mqtt.url, use a name that the certificate has"
        elif error.verify_code in _OUT_OF_DATE:
            remedy = "Check this machine's clock, or renew the certificate"
        return f"The broker's certificate is not trusted: {error.verify_message.rstrip('.')}. {remedy}."
    cause = getattr(error, "reason", None) or error.strerror or "no answer in time"
    if config.uses_tls and isinstance(error, ssl.SSLError | ConnectionResetError):
        return (
            f"TLS could not begin ({cause}). If port {port} has no TLS, write mqtt://; "
            "if the broker wants a certificate, check mqtt.cert_file."
        )
    return f"Cannot reach {host}: {cause}. Check mqtt.url, the network and any firewall."


def _password(config: MqttConfig) -> str | None:
    if config.password_file is None:
        return None if config.password is None else config.password.get_secret_value()
    try:
        return read_password(config.password_file)
    except ValueError as error:
        raise AbreastError(f"mqtt.password_file: {str(error).rstrip('.')}.") from None


def _tls_context(config: MqttConfig) -> ssl.SSLContext:
    def refuse_locked_key() -> NoReturn:  # OpenSSL would ask at the terminal
        raise AbreastError(f"The key in {config.key_file or config.cert_file} is encrypted. Give one that is not.")

    for path in filter(None, (config.ca_file, config.cert_file, config.key_file)):
        try:
            path.open("rb").close()  # OpenSSL's own error names no file
        except OSError as error:
            raise AbreastError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    try:
        context = ssl.create_default_context(cafile=config.ca_file)
    except OSError:
        raise AbreastError(f"{config.ca_file} holds no certificate. Give mqtt.ca_file one in PEM.") from None
    if config.cert_file is not None:
        try:
            context.load_cert_chain(config.cert_file, config.key_file, refuse_locked_key)
        except OSError:
            message = "mqtt.cert_file and key_file are not a certificate and its own key. Give both, in PEM."
            raise AbreastError(message) from None
    return context
