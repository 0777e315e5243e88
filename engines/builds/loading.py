"""Opens a built model on a device, importing only that device's libraries."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from engines.core.devices import Device
from engines.core.engine import Engine
from engines.core.payloads import Options, Tensors
from engines.core.plan import Artifact


def open_engine(
    artifact: Artifact, device: Device, *, slots: int = 1, timeout_s: float = 2.0, cpu_threads: int = 1
) -> Engine:
    if device.kind == "dla":
        from engines.dla.engine import DlaEngine

        return DlaEngine(artifact, core=device.index or 0, slots=slots, timeout_s=timeout_s)
    if device.kind == "gpu":
        from engines.gpu.engine import GpuEngine

        return GpuEngine(artifact, slots=slots)
    from engines.cpu.engine import CpuEngine

    return CpuEngine(artifact, slots=slots, threads=cpu_threads)


@contextmanager
def open_parts(artifact: Artifact) -> Iterator[dict[int, Callable[[Tensors], Tensors]]]:
    """A model's GPU segments, for `Processor.run`. They bring CUDA into the process, so a DLA lane must not."""
    from engines.tasks.processor import Processor

    def run(processor: Processor, engine: Engine, inputs: Tensors) -> Tensors:
        outputs = processor.run(engine, inputs, Options())
        assert isinstance(outputs, Tensors)
        return outputs

    with ExitStack() as engines:
        yield {
            index: partial(run, Processor(part), engines.enter_context(open_engine(part, Device("gpu"))))
            for index, part in artifact.parts.items()
        }
