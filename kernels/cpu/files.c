/* Reading many small ranges of a file, for which Python would release the GIL each time. */
#include <errno.h>
#include <string.h>

#include "kernels.h"

#ifdef _WIN32
#include <io.h>
#include <windows.h>

i64 read_at(int descriptor, u8 *buffer, u32 size, u64 offset) {
    OVERLAPPED place = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
    DWORD got = 0;
    if (ReadFile((HANDLE)_get_osfhandle(descriptor), buffer, size, &got, &place)) return got;
    errno = EIO;
    return GetLastError() == ERROR_HANDLE_EOF ? 0 : -1;
}
#else
#include <unistd.h>

i64 read_at(int descriptor, u8 *buffer, u32 size, u64 offset) {
    return pread(descriptor, buffer, size, (off_t)offset);
}
#endif

#define LONGEST_READ (1u << 30)

/* Reverses the bytes of each item. Compilers vectorise this form, and none that moves single bytes. */
QEM_INLINE void swap_bytes(u8 *bytes, u64 size, u32 item) {
    for (u64 at = 0; at < size; at += item) {
        u16 original[4], swapped[4];
        memcpy(original, bytes + at, item);
        for (u32 k = 0; k < item / 2; k++)
            swapped[item / 2 - 1 - k] = (u16)(original[k] << 8 | original[k] >> 8);
        memcpy(bytes + at, swapped, item);
    }
}

/* Flips the rows and swaps the bytes of a run, while it is still in the processor's cache.
 * A constant size lets each loop be vectorised. */
QEM_INLINE void put_in_order(const RunsJob *job, u8 *run) {
    u64 row = job->flipped_bytes;
    for (u8 *top = run, *bottom = run + job->run_bytes - row; row && top < bottom; top += row, bottom -= row)
        for (u64 at = 0; at < row; at++) {
            u8 original = top[at];
            top[at] = bottom[at];
            bottom[at] = original;
        }
    if (job->swapped_bytes == 2) swap_bytes(run, job->run_bytes, 2);
    if (job->swapped_bytes == 4) swap_bytes(run, job->run_bytes, 4);
    if (job->swapped_bytes == 8) swap_bytes(run, job->run_bytes, 8);
}

QEM_INLINE i64 read_runs_body(const RunsJob *job, Vectors vectors) {
    (void)vectors;
    bool as_one = job->stride == job->run_bytes && !job->swapped_bytes && !job->flipped_bytes;
    u64 runs = as_one ? 1 : job->runs, size = as_one ? job->runs * job->run_bytes : job->run_bytes;
    for (u64 run = 0; run < runs; run++) {
        u8 *bytes = job->bytes + run * size;
        for (u64 done = 0; done < size;) {
            u32 wanted = (u32)QEM_MIN(size - done, LONGEST_READ);
            i64 got = read_at(job->descriptor, bytes + done, wanted, job->offset + run * job->stride + done);
            if (got == 0) return (i64)run;
            if (got < 0 && errno != EINTR) return KERNEL_SEE_ERRNO;
            if (got > 0) done += (u64)got;
        }
        put_in_order(job, bytes);
    }
    return KERNEL_OK;
}

QEM_KERNEL(read_runs, RunsJob)
