// Notes the time, in nanoseconds. Launched between a plan's steps, it times them within a graph.
KERNEL(u64* note) {
  if (threadIdx.x == 0) *note = nanoseconds();
}
