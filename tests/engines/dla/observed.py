"""The DLA engine, with a view of its insides."""

from dataclasses import asdict

from engines.dla.engine import DlaEngine


class ObservedEngine(DlaEngine):
    def describe(self):
        """What the driver said of the core and the loadable. Tensors are in the driver's order."""
        return {
            "device_version": self.device_version,
            "task_timeout_set": self.task_timeout_set,
            "inputs": [{"tensor": spec.name, **asdict(descriptor)} for descriptor, spec in self._inputs],
            "outputs": [{"tensor": spec.name, **asdict(descriptor)} for descriptor, spec in self._outputs],
        }
