/* Scratch memory that is kept from one call to the next, since fresh memory costs a fault for every page. */
#include <stdint.h>
#include <stdlib.h>

#include "kernels.h"

#define SIZE_CLASSES 26 /* of 2^n bytes. Anything larger is not kept */
#define KEPT_OF_A_CLASS 256

typedef struct {
    void *allocation;
    u32 size_class;
} Header;

static void *idle[SIZE_CLASSES][KEPT_OF_A_CLASS];

static Header *header_of(void *workspace) { return (Header *)workspace - 1; }

#ifdef QEM_EXACT_WORKSPACES /* so that a sanitizer sees the bounds of each */
void *take_workspace(u64 bytes) {
    void *workspace;
    return posix_memalign(&workspace, CACHE_LINE, bytes) ? NULL : workspace;
}

void give_workspace(void *workspace) { free(workspace); }
#else
void *take_workspace(u64 bytes) {
    u32 size_class = 16;
    while (size_class < SIZE_CLASSES && bytes > 1ull << size_class) size_class++;
    if (size_class < SIZE_CLASSES) {
        bytes = 1ull << size_class;
        for (void **slot = idle[size_class]; slot < idle[size_class] + KEPT_OF_A_CLASS; slot++) {
            if (!__atomic_load_n(slot, __ATOMIC_RELAXED)) continue;
            void *workspace = __atomic_exchange_n(slot, NULL, __ATOMIC_ACQUIRE);
            if (workspace) return workspace;
        }
    }
    u8 *allocation = malloc(bytes + 2 * CACHE_LINE);
    if (!allocation) return NULL;
    void *workspace = allocation + 2 * CACHE_LINE - (uintptr_t)allocation % CACHE_LINE;
    *header_of(workspace) = (Header){allocation, size_class};
    return workspace;
}

void give_workspace(void *workspace) {
    if (!workspace) return;
    Header header = *header_of(workspace);
    for (u32 i = 0; header.size_class < SIZE_CLASSES && i < KEPT_OF_A_CLASS; i++) {
        void *none = NULL, **slot = &idle[header.size_class][i];
        if (__atomic_compare_exchange_n(slot, &none, workspace, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
            return;
    }
    free(header.allocation);
}
#endif

void free_workspaces(void) {
    for (u32 size_class = 0; size_class < SIZE_CLASSES; size_class++)
        for (u32 i = 0; i < KEPT_OF_A_CLASS; i++) {
            void *workspace = __atomic_exchange_n(&idle[size_class][i], NULL, __ATOMIC_ACQUIRE);
            if (workspace) free(header_of(workspace)->allocation);
        }
}
