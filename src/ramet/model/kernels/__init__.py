"""Optional C kernels for a CPU. Without a compiler, torch's own operators do the same work."""
