import os

from engines.cpu.offline_cores import guard_onnxruntime

# As the command does, before any benchmark imports ONNX Runtime.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
guard_onnxruntime()
