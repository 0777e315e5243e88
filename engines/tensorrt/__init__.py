"""What the DLA and the GPU share of TensorRT."""
