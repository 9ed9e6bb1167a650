/* Storing uint32 counts as uint16. */
#ifndef QEM_NARROW_H
#define QEM_NARROW_H

#include "common.h"

/* Stores one count, and returns the bits that this loses. `marker` is all ones for a pixel that must
 * have the all-ones marker, which is stored as 0, and zero for any other pixel. */
QEM_INLINE u32 narrow_count(u32 count, u32 marker, u16 *stored) {
    u32 value = count ^ marker;
    *stored = (u16)value;
    return value & (marker | 0xffff0000u);
}

#endif
