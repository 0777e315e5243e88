"""The DLA engine, with a view of its insides."""

from dataclasses import asdict

from engines.dla.engine import DlaEngine


class ObservedEngine(DlaEngine):
    def describe(self):
        """What the driver said of the core and the loadable. Tensors are in the driver's order."""
        loadable = self.loadables[0]
        return {
            "device_version": loadable.device_version,
            "task_timeout_set": loadable.task_timeout_set,
            "inputs": [{"tensor": spec.name, **asdict(descriptor)} for descriptor, spec in loadable.inputs],
            "outputs": [{"tensor": spec.name, **asdict(descriptor)} for descriptor, spec in loadable.outputs],
        }
