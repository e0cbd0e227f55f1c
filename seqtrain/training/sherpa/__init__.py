"""A transducer as the ONNX files that the `sherpa-onnx` package runs."""
