"""What a layer computes from weights that are inputs of a graph. The arithmetic is that of ComfyUI's own layers."""
