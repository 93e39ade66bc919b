"""Adapters between ComfyUI's hooks and the rest of the pack."""
