"""YOLO's heads, and the way from their outputs to boxes."""
