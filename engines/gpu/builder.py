"""Builds a TensorRT engine for the GPU from a plan."""

from pathlib import Path
from typing import Any

import onnx
from onnx.shape_inference import infer_shapes

from engines.core.errors import BuildError
from engines.core.plan import DEVICE_GRAPH_FILE, Plan
from engines.core.progress import Progress
from engines.gpu.batch_sizes import FIRST_SHARING_PROFILES, STATIONS, batch_sizes
from engines.gpu.manifest import NO_BATCHES_FILE, BatchManifest, Binding, Manifest
from engines.gpu.timing_cache import TimingCache
from engines.gpu.wrapping import wrap_graph
from engines.graph.batching import NotBatchable, batched_model
from engines.graph.network import Network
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
    plan: Plan,
    plan_folder: Path,
    out: Path,
    *,
    timing_cache: Path,
    max_batch: int = 1,
    progress: Progress = lambda text: None,
) -> None:
    """Writes the engine and its manifest into `out`. `timing_cache` should be one file a GPU and TensorRT version.

    With `max_batch` above one, it also writes an engine for batches, or else why there is none.
    """
    check_precision(plan.precision)
    _build(onnx.load(plan_folder / DEVICE_GRAPH_FILE), plan, (), out, timing_cache, progress)
    if max_batch == 1:
        return
    sizes = batch_sizes(max_batch, shares_profile=tensorrt_version() >= FIRST_SHARING_PROFILES)
    try:
        model = batched_model(Network.from_model(infer_shapes(onnx.load(plan_folder / DEVICE_GRAPH_FILE))))
        _build(model, plan, sizes, out, timing_cache, progress)
        return
    except NotBatchable as error:
        reason = f"The model cannot run in batches: {error}."
    except BuildError as error:
        reason = str(error)
    progress(reason)
    (out / NO_BATCHES_FILE).write_text(reason, encoding="utf-8")


def _build(
    model: onnx.ModelProto, plan: Plan, sizes: tuple[int, ...], out: Path, cache_path: Path, progress: Progress
) -> None:
    """The engine for these sizes of batch. With none, the static one."""
    wrapped, builder = wrap_graph(model, plan, is_batched=bool(sizes)), create_builder()
    convert = plan.precision == "fp16" and tensorrt_version() >= FIRST_WITHOUT_PRECISION_FLAGS
    parsed = ParsedNetwork(builder, _in_half(wrapped.model) if convert else wrapped.model)
    manifest = Manifest(
        tensorrt=import_tensorrt().__version__,
        inputs=_as_parsed(wrapped.inputs, parsed.inputs),
        outputs=_as_parsed(wrapped.outputs, parsed.outputs),
        shortlist=wrapped.shortlist,
    )
    what = f"the {plan.precision.upper()} GPU engine"
    if sizes:
        manifest, what = BatchManifest(**dict(manifest), sizes=sizes), f"{what} for batches of up to {sizes[-1]}"
    for afresh in (False, True):
        config = _configure(builder, parsed, plan)
        if sizes:
            _add_profiles(builder, config, manifest.inputs, sizes)
        cache = TimingCache(config, cache_path, afresh=afresh)
        if (engine := run_build(builder, parsed, config, what, progress)) is not None:
            cache.save()
            out.mkdir(parents=True, exist_ok=True)
            (out / manifest.engine_file).write_bytes(engine)
            manifest.save(out)
            return
        if not cache.was_loaded:
            break
        progress("The build failed. Trying once more without the timing cache.")
    raise BuildError(
        f"TensorRT could not build {what} ({summarize(take_messages())}). "
        + (
            "Free some memory, and lower max_batch."
            if sizes
            else 'Free some memory, try another precision, or run the model on "cpu".'
        )
    )


def _add_profiles(builder: Any, config: Any, inputs: tuple[Binding, ...], sizes: tuple[int, ...]) -> None:
    """All are alike, so that the kernels are timed once: for half the largest batch."""
    version = tensorrt_version()
    if FIRST_SHARING_PROFILES <= version < (10, 0):  # from 10 on they always share
        config.set_preview_feature(import_tensorrt().PreviewFeature.PROFILE_SHARING_0806, True)
    for _ in range(1 if version >= FIRST_SHARING_PROFILES else STATIONS * len(sizes)):
        profile = builder.create_optimization_profile()
        for binding in inputs:
            profile.set_shape(binding.tensor, *map(binding.shape, (sizes[0], max(sizes[0], sizes[-1] // 2), sizes[-1])))
        config.add_optimization_profile(profile)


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
