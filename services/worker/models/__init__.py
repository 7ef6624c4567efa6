"""Model architectures, written over a kernel interface that each runner implements."""
