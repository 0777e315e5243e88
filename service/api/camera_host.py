"""Brings the cameras into a server with the first configuration that names one or a broker."""

from collections.abc import Mapping

from fastapi import FastAPI

from engines.core.plan import Plan
from service.api.camera_collector import CameraMetrics
from service.config.schema import Config
from service.runtime.runtime import Labels, Runtime


class CameraHost:
    def __init__(self, app: FastAPI, runtime: Runtime) -> None:
        self._state, self._runtime = app.state, runtime
        self._is_stopping = False
        runtime.config_checks.append(self._check)
        runtime.on_switch.append(self._follow)

    async def stop(self) -> None:
        self._is_stopping = True
        if self._state.cameras is not None:
            await self._state.cameras.stop()

    @staticmethod
    def _check(config: Config, plans: Mapping[str, Plan], labels: Labels) -> None:
        if config.cameras:
            from service.cameras.analysis import check_models

            check_models(config, plans, labels)

    def _follow(self) -> None:
        state, config = self._state, self._runtime.config
        if state.cameras is None and (config.cameras or config.mqtt):
            from service.cameras.registry import CameraRegistry

            state.cameras = CameraRegistry(self._runtime)
            state.metrics.registry.register(CameraMetrics(state.cameras))
        if state.cameras is not None and not self._is_stopping:
            state.cameras.follow_config()
