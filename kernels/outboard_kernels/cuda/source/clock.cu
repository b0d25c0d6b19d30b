// Records the time, in nanoseconds. Launched between a plan's commands, it times them on the GPU.
KERNEL(u64* stamp) {
  if (threadIdx.x == 0) *stamp = nanoseconds();
}
