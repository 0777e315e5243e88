"""abreast serve"""

import signal
from typing import Annotated

import typer

from service.cli.options import ConfigArgument, ModelOption


def command(
    config: ConfigArgument = None,
    model: ModelOption = None,
    camera: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=URL", help="A camera or a video file for the first detector. May be repeated."),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="Default: 127.0.0.1. Any wider, set ABREAST_API_KEY as well.")
    ] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: 8000. 0 takes a free one.")] = None,
) -> None:
    """Serve the models over HTTP. SIGTERM or Ctrl-C finishes admitted work and stops.

    SIGHUP reads the configuration and the models again, as `abreast reload` does.

    Example: abreast serve --model yolo=yolov5s.onnx@dla --model resnet=resnet18.onnx@gpu
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    from service.api.server import serve
    from service.cli.camera_flags import cameras_of
    from service.common.logs import configure_logging
    from service.config.loading import read_config
    from service.models.selection import ConfigSource

    settings = read_config(config)
    configure_logging(settings.server.log_format)
    chosen = {key: value for key, value in (("host", host), ("port", port)) if value is not None}
    serve(ConfigSource(config, settings, model, chosen, cameras_of(camera or ())))
