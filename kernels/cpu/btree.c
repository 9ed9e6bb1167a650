/* Walking HDF5's version 1 B-tree of chunks. */
#include <errno.h>
#include <string.h>

#include "kernels.h"

#define NODE_HEADER_BYTES 24
#define NODE_ENTRIES 64 /* HDF5's default; a fuller node is left to h5py */
#define DEEPEST 8
/* An entry is a chunk's size, its skipped filters, its origin with one more axis, and an address. */
#define ENTRY_BYTES(rank) (8 + 8 * ((rank) + 1) + 8)

static bool read_exactly(int descriptor, u8 *buffer, u64 size, u64 address) {
    i64 got;
    do got = read_at(descriptor, buffer, (u32)size, address);
    while (got < 0 && errno == EINTR);
    return got == (i64)size;
}

/* Keys are origins, compared axis by axis. The last axis counts the bytes of a value. */
static int compare_keys(const IndexJob *job, const u8 *left, const u8 *right) {
    for (u32 axis = 0; axis <= job->rank; axis++) {
        u64 a = load_le64(left + 8 + 8 * axis), b = load_le64(right + 8 + 8 * axis);
        if (a != b) return a < b ? -1 : 1;
    }
    return 0;
}

static bool record_chunk(const IndexJob *job, const u8 *entry, u64 address) {
    u64 cell = 0, size = load_le32(entry);
    for (u32 axis = 0; axis < job->rank; axis++) {
        u64 origin = load_le64(entry + 8 + 8 * axis), length = job->chunk[axis];
        u64 place = length == 1 || !origin ? origin : origin / length; /* dividing is slow */
        if (place >= job->grid[axis] || place * length != origin) return false;
        cell = cell * job->grid[axis] + place;
    }
    if (load_le64(entry + 8 + 8 * job->rank) || cell >= job->cells || job->sizes[cell]) return false;
    if (!size || size > job->file_bytes - address) return false;
    job->addresses[cell] = (i64)address;
    job->sizes[cell] = (i64)size;
    job->skipped[cell] = load_le32(entry + 4);
    return true;
}

/* Records the chunks under a node.
 * `level` is the one that this node must have, or -1 for the root. Its chunks must lie from key `low` up to
 * key `high`, or HDF5 would not find them. Each cell can be listed once, so a cycle fails too. */
static i64 visit(const IndexJob *job, u64 address, int level, const u8 *low, const u8 *high) {
    u8 node[NODE_HEADER_BYTES + (NODE_ENTRIES + 1) * ENTRY_BYTES(MOST_AXES)];
    u64 entry_bytes = ENTRY_BYTES(job->rank);
    if (!read_exactly(job->descriptor, node, NODE_HEADER_BYTES + (NODE_ENTRIES + 1) * entry_bytes - 8,
                      address))
        return INDEX_UNEXPECTED;
    u32 used = load_le16(node + 6);
    if (memcmp(node, "TREE\1", 5) || !used || used > NODE_ENTRIES) return INDEX_UNEXPECTED;
    if (level < 0 ? node[5] > DEEPEST : node[5] != level) return INDEX_DAMAGED;
    for (u32 i = 0; i < used; i++) {
        const u8 *entry = node + NODE_HEADER_BYTES + i * entry_bytes, *next = entry + entry_bytes;
        const u8 *from = low && compare_keys(job, low, entry) > 0 ? low : entry;
        const u8 *to = high && compare_keys(job, high, next) < 0 ? high : next;
        u64 child = load_le64(next - 8);
        if (child > job->file_bytes) return INDEX_DAMAGED;
        if (node[5]) {
            i64 verdict = visit(job, child, node[5] - 1, from, to);
            if (verdict != INDEX_ORDERLY) return verdict;
        } else if (from != entry || compare_keys(job, entry, to) >= 0 || !record_chunk(job, entry, child)) {
            return INDEX_DAMAGED;
        }
    }
    return INDEX_ORDERLY;
}

i64 index_chunks(const IndexJob *job) {
    memset(job->addresses, 0, job->cells * sizeof(i64));
    memset(job->sizes, 0, job->cells * sizeof(i64));
    memset(job->skipped, 0, job->cells * sizeof(i64));
    i64 verdict = visit(job, job->root, -1, NULL, NULL);
    if (verdict != INDEX_ORDERLY) return verdict;
    for (u64 cell = 0; cell < job->cells; cell++) {
        i64 gap = cell ? job->addresses[cell] - job->addresses[cell - 1] - job->sizes[cell - 1] : 0;
        if (!job->sizes[cell] || job->skipped[cell] || (u64)gap > job->largest_gap) return INDEX_DISORDERLY;
    }
    return INDEX_ORDERLY;
}
