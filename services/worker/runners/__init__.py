"""Running a batch on a device. Only these modules import torch or the kernels."""
