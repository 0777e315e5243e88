"""The engine interface, tensors, plans, devices and errors. Imports no device library, decoder or ONNX."""
