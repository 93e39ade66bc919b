"""The launch flag, --use-sage-attention."""
