"""Adapters for the engines that share a sequence out among GPUs. Each imports its engine only when it is called."""
