"""Using a trained model: the Detector, its inputs and outputs, and export to ONNX."""
