/* Reading many small stretches of a file, for which Python would trade the GIL each time. */
#include <errno.h>

#include "kernels.h"

#ifdef _WIN32
#include <io.h>
#include <windows.h>

static i64 read_at(int descriptor, u8 *buffer, u32 size, u64 offset) {
    OVERLAPPED place = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
    DWORD got = 0;
    if (ReadFile((HANDLE)_get_osfhandle(descriptor), buffer, size, &got, &place)) return got;
    errno = EIO;
    return GetLastError() == ERROR_HANDLE_EOF ? 0 : -1;
}
#else
#include <unistd.h>

static i64 read_at(int descriptor, u8 *buffer, u32 size, u64 offset) {
    return pread(descriptor, buffer, size, (off_t)offset);
}
#endif

#define LONGEST_READ (1u << 30)

i64 read_runs(const RunsJob *job) {
    bool adjoin = job->stride == job->run_bytes;
    u64 runs = adjoin ? 1 : job->runs, size = adjoin ? job->runs * job->run_bytes : job->run_bytes;
    for (u64 run = 0; run < runs; run++)
        for (u64 done = 0; done < size;) {
            u32 wanted = size - done < LONGEST_READ ? (u32)(size - done) : LONGEST_READ;
            i64 got = read_at(job->descriptor, job->bytes + run * size + done, wanted,
                              job->offset + run * job->stride + done);
            if (got == 0) return (i64)run;
            if (got < 0 && errno != EINTR) return KERNEL_SEE_ERRNO;
            if (got > 0) done += (u64)got;
        }
    return KERNEL_OK;
}
