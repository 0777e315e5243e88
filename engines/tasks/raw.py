"""The task `raw`: a model's own tensors go in and come out."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

from engines.core.payloads import Options, Result, Tensors
from engines.core.plan import BuildConfig, Plan, TensorSpec
from engines.core.tensors import Array
from engines.tasks.task import Interpretation, Postprocessor, Task

if TYPE_CHECKING:
    from engines.graph.network import Network
    from engines.tasks.outputs import ModelOutputs


class Raw(Task):
    name = "raw"
    noun = "a model of tensors"

    def recognise(
        self, network: "Network", build_config: BuildConfig, names: tuple[str, ...] | None, asked: bool
    ) -> Interpretation:
        return Interpretation("raw", "raw")

    def postprocessor(self, plan: Plan, kernels: ctypes.CDLL | None) -> Postprocessor:
        return _AllOutputs()

    def output_specs(self, plan: Plan) -> Sequence[TensorSpec]:
        # A result that a device holds in FP16 or in scaled INT8 is read as FP32.
        return [
            spec.model_copy(update={"dtype": "float32"}) if spec.dtype == "float16" or spec.scale else spec
            for spec in plan.results
        ]

    def output_arrays(self, result: Result) -> dict[str, Array]:
        assert isinstance(result, Tensors)
        return result.arrays


class _AllOutputs(Postprocessor):
    def finish(self, outputs: "ModelOutputs", options: Options) -> Tensors:
        return Tensors(outputs.read_all())
