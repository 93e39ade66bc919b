"""Safe use of torch.compile: finding blocks, the config, the cache and the fp16 guard. Knows torch, not ComfyUI."""
