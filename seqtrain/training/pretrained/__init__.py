"""Models as folders of safetensors and JSON: our own, and NVIDIA's Parakeet as `transformers` stores it."""
