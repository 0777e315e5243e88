"""The task `raw`: a model's own tensors go in and come out."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

from engines.core.payloads import Options, Tensors
from engines.core.plan import Plan, TensorSpec
from engines.tasks.task import Evidence, Interpretation, ModelFile, Postprocessor, Task, own_output_specs

if TYPE_CHECKING:
    from engines.graph.network import Network
    from engines.tasks.outputs import ModelOutputs


class Raw(Task):
    name = "raw"
    noun = "a model of tensors"

    def recognise(self, network: "Network", model: ModelFile, evidence: Evidence) -> Interpretation:
        return Interpretation("raw", "raw")

    def postprocessor(self, plan: Plan, kernels: ctypes.CDLL | None) -> Postprocessor:
        return _AllOutputs()

    def output_specs(self, plan: Plan) -> Sequence[TensorSpec]:
        return own_output_specs(plan)


class _AllOutputs(Postprocessor):
    def finish(self, outputs: "ModelOutputs", options: Options) -> Tensors:
        return Tensors(outputs.read_all())
