"""Builds a TensorRT engine for the GPU from a plan."""

from pathlib import Path
from typing import Any

import onnx

from engines.core.errors import BuildError
from engines.core.plan import DEVICE_GRAPH_FILE, Plan
from engines.core.progress import Progress
from engines.gpu.manifest import ENGINE_FILE, Binding, Manifest
from engines.gpu.timing_cache import TimingCache
from engines.gpu.wrapping import wrap_graph
from engines.tensorrt.building import ParsedNetwork, create_config, run_build
from engines.tensorrt.library import (
    FIRST_WITHOUT_PRECISION_FLAGS,
    NUMPY_TYPES,
    check_precision,
    create_builder,
    import_tensorrt,
    summarize,
    take_messages,
    tensorrt_version,
)

# ONNX Runtime's converter keeps these in FP32 for want of kernels of its own.
HALF_IN_TENSORRT = {"Resize", "Upsample", "TopK", "Min", "Max"}


def build_engine(
    plan: Plan, plan_folder: Path, out: Path, *, timing_cache: Path, progress: Progress = lambda text: None
) -> None:
    """Writes the engine and its manifest into `out`. `timing_cache` should be one file a GPU and TensorRT version."""
    trt = import_tensorrt()
    has_flags = tensorrt_version() < FIRST_WITHOUT_PRECISION_FLAGS
    check_precision(plan.precision)
    wrapped = wrap_graph(onnx.load(plan_folder / DEVICE_GRAPH_FILE), plan)
    builder = create_builder()
    convert = plan.precision == "fp16" and not has_flags
    parsed = ParsedNetwork(builder, _in_half(wrapped.model) if convert else wrapped.model)
    manifest = Manifest(
        tensorrt=trt.__version__,
        inputs=_as_parsed(wrapped.inputs, parsed.inputs),
        outputs=_as_parsed(wrapped.outputs, parsed.outputs),
        shortlist=wrapped.shortlist,
    )
    engine = _build(builder, parsed, plan, timing_cache, progress)
    out.mkdir(parents=True, exist_ok=True)
    (out / ENGINE_FILE).write_bytes(engine)
    manifest.save(out)


def _build(builder: Any, parsed: ParsedNetwork, plan: Plan, cache_path: Path, progress: Progress) -> bytes:
    what = f"the {plan.precision.upper()} GPU engine"
    for afresh in (False, True):
        config = _configure(builder, parsed, plan)
        cache = TimingCache(config, cache_path, afresh=afresh)
        if (engine := run_build(builder, parsed, config, what, progress)) is not None:
            cache.save()
            return engine
        if not cache.was_loaded:
            break
        progress("The build failed. Trying once more without the timing cache.")
    raise BuildError(
        f"TensorRT could not build {what} ({summarize(take_messages())}). "
        'Free some memory, try another precision, or run the model on "cpu".'
    )


def _configure(builder: Any, parsed: ParsedNetwork, plan: Plan) -> Any:
    flags = import_tensorrt().BuilderFlag
    config = create_config(builder)
    if plan.precision == "fp32":
        config.clear_flag(flags.TF32)  # on by default, and no more precise than FP16
    if tensorrt_version() < FIRST_WITHOUT_PRECISION_FLAGS:
        parsed.set_precision(config, plan, flags.PREFER_PRECISION_CONSTRAINTS)
    return config


def _in_half(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers import float16

    kept = [op for op in float16.DEFAULT_OP_BLOCK_LIST if op not in HALF_IN_TENSORRT]
    converted: onnx.ModelProto = float16.convert_float_to_float16(model, keep_io_types=True, op_block_list=kept)
    return converted


def _as_parsed(bindings: tuple[Binding, ...], tensors: list[Any]) -> tuple[Binding, ...]:
    """With the types that the parser chose: it narrows float64, and before version 10 also int64."""
    types = {tensor.name: tensor.dtype.name for tensor in tensors}
    parsed = []
    for binding in bindings:
        dtype = NUMPY_TYPES.get(types.get(binding.tensor, ""))
        if dtype is None:
            raise BuildError(
                f"TensorRT cannot exchange the {binding.spec.dtype} tensor {binding.spec.name} with the host. "
                'Export it as float32 or int32, or run the model on "cpu".'
            )
        parsed.append(Binding(tensor=binding.tensor, spec=binding.spec.model_copy(update={"dtype": dtype})))
    return tuple(parsed)
