"""Our Triton kernels. Only `reference` and `tiles` can be imported without Triton."""
