"""Work on ONNX graphs: folding, rewrites, the DLA's rules, the cut and INT8."""
