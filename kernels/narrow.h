/* Storing uint32 counts as uint16. */
#ifndef QEM_NARROW_H
#define QEM_NARROW_H

#include "common.h"

/* `marker` is all ones for a pixel that must hold the all-ones marker, stored as 0, and zero for
 * any other. Returns the bits that storing the count would lose. */
QEM_INLINE u32 narrow_count(u32 count, u32 marker, u16 *stored) {
    u32 value = count ^ marker;
    *stored = (u16)value;
    return value & (marker | 0xffff0000u);
}

#endif
