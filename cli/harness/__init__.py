"""Runs workflows on a real ComfyUI server, for the demo, the benchmark and the tests."""
