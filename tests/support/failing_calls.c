// Preloaded, this makes a process's calls on files fail at a chosen point, SQLite's among them.
// The modes are those of failing_disk.py.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stddef.h>

int point = -1, mode, calls;
const void* failed_kind;

static int fails(const void* kind) {
  if (calls++ == point) return failed_kind = kind, 1;
  return point >= 0 && failed_kind && (mode == 2 || (mode == 1 && kind == failed_kind));
}

// Each of these takes at most four integers or pointers, and a long passes any of them on.
#define WRAP(name)                                                            \
  long name(long a, long b, long c, long d) {                                 \
    long (*real)(long, long, long, long) = dlsym(RTLD_NEXT, #name);           \
    return fails(real) ? (errno = EIO, -1) : real(a, b, c, d);                \
  }

WRAP(open) WRAP(open64) WRAP(pwrite) WRAP(pwrite64) WRAP(ftruncate) WRAP(ftruncate64)
WRAP(mkdir) WRAP(rename) WRAP(unlink)

// These need not be real, since no power will be cut.
int fsync(int descriptor) { return fails(fsync) ? (errno = EIO, -1) : 0; }
int fdatasync(int descriptor) { return fsync(descriptor); }
