"""The CUDA back end. Start at `planner`. Only `cupy_driver`, `cublas` and `cudnn` call the GPU."""
