/* The reversible steps between a value of any type and the compact codec's lanes
 * (docs/reference/compact-codec.md). Each pixel of a chunk takes the first step that fits all its values.
 *
 * Floats are treated as bits. The few floating-point operations are exact or are rounded as IEEE 754 lays
 * down. No product is added to, which a compiler might fuse, and no number is subnormal, which a device might
 * flush to zero. So every device gives the same lanes.
 */
#ifndef QEM_STEPS_H
#define QEM_STEPS_H

#include "common.h"

#define LANE_OFFSET 0x8000u
#define WIDE_OFFSET 0x80008000u /* puts the numbers near 0 in the middle of both lanes */
#define NAN_LANE 0xffffu        /* the count that stands for the usual NaN */
#define FLOAT32_FRACTION_BITS 23
#define FLOAT32_BIAS 127
#define MOST_CORRECTION 7 /* as in a Multiple: from 4 last places down to 3 up */

/* A value, as two words. Only a type of 64 bits has a `rest`: the half that a small whole number does not
 * need, which is an integer's high half and a float's low half. */
typedef struct {
    u32 word, rest;
} Value;

typedef struct {
    u32 item_bytes; /* 2, 4 or 8. A type of one byte lies in an item of two */
    u32 is_float;
    u32 word_bits;           /* 8, 16 or 32 */
    u32 fraction_bits, bias; /* of a float's word */
} ValueType;

typedef union {
    float real;
    u32 bits;
} Float32;

typedef union {
    double real;
    u64 bits;
} Float64;

QEM_INLINE Value load_value(ValueType type, const void *items, u64 index) {
    const u32 *words = (const u32 *)items;
    Value value = {0, 0};
    if (type.item_bytes == 2) value.word = ((const u16 *)items)[index];
    if (type.item_bytes == 4) value.word = words[index];
    if (type.item_bytes == 8) {
        value.word = words[2 * index + type.is_float];
        value.rest = words[2 * index + 1 - type.is_float];
    }
    return value;
}

QEM_INLINE void store_value(ValueType type, void *items, u64 index, Value value) {
    u32 *words = (u32 *)items;
    if (type.item_bytes == 2) ((u16 *)items)[index] = (u16)(value.word & ~0u >> (32 - type.word_bits));
    if (type.item_bytes == 4) words[index] = value.word;
    if (type.item_bytes == 8) {
        words[2 * index + type.is_float] = value.word;
        words[2 * index + 1 - type.is_float] = value.rest;
    }
}

/* All ones if the condition holds. The steps choose by masks, as a branch would stop the vectoriser. */
QEM_INLINE u32 mask_if(bool condition) { return 0 - (u32)condition; }
QEM_INLINE u32 select_by(u32 mask, u32 chosen, u32 other) { return (chosen & mask) | (other & ~mask); }

QEM_INLINE u32 magnitude_mask(ValueType type) { return (1u << (type.word_bits - 1)) - 1; }
QEM_INLINE u32 infinity_of(ValueType type) { return magnitude_mask(type) & ~0u << type.fraction_bits; }
QEM_INLINE u32 usual_nan_of(ValueType type) { return infinity_of(type) | 1u << type.fraction_bits >> 1; }

/* ---- Whole numbers, in two's complement. A float -n is the number -n - 1, so -0 is not 0. ---- */

/* Returns a value's number. If the value has none, `value_of_number` does not give the value back. */
QEM_INLINE u32 number_of_value(ValueType type, Value value) {
    u32 sign = value.word >> (type.word_bits - 1), magnitude = value.word & magnitude_mask(type);
    if (!type.is_float) return value.word | ((0 - sign) & ~magnitude_mask(type));
    u32 one = type.bias << type.fraction_bits, most = (24u << type.fraction_bits) - 1;
    Float32 size;
    size.bits = (FLOAT32_BIAS << FLOAT32_FRACTION_BITS) +
                (QEM_MIN(magnitude - one, most) << (FLOAT32_FRACTION_BITS - type.fraction_bits));
    return ((u32)(i32)size.real & mask_if(magnitude >= one)) ^ (0 - sign);
}

QEM_INLINE Value value_of_number(ValueType type, u32 number) {
    u32 sign = number >> 31;
    Value value = {number, type.item_bytes == 8 ? 0 - sign : 0};
    if (!type.is_float) return value;
    Float32 size = {(float)(i32)(number ^ (0 - sign))};
    u32 magnitude = (size.bits >> (FLOAT32_FRACTION_BITS - type.fraction_bits)) +
                    ((type.bias - FLOAT32_BIAS) << type.fraction_bits);
    value.word = sign << (type.word_bits - 1) | (magnitude & mask_if(size.bits != 0) & magnitude_mask(type));
    value.rest = 0;
    return value;
}

/* Returns a bit for each step that does not fit a value. STEP_PARTS fits all. */
QEM_INLINE u32 misfits_of(ValueType type, Value value) {
    u32 number = number_of_value(type, value);
    Value back = value_of_number(type, number);
    bool is_whole = back.rest == value.rest, is_nan = false, is_short = false;
    if (type.is_float) {
        is_whole &= (back.word == value.word) & ((value.word & magnitude_mask(type)) < infinity_of(type));
        is_nan = (value.word == usual_nan_of(type)) & (value.rest == 0);
        is_short = (type.item_bytes == 8 ? value.rest : value.word) % 2 == 0;
    }
    u32 whole = mask_if(is_whole);
    u32 count = (whole & mask_if(number <= 0xffff - type.is_float)) | mask_if(is_nan);
    u32 offset = whole & mask_if(number + LANE_OFFSET <= 0xffff);
    return (~count & 1 << STEP_COUNT) | (~offset & 1 << STEP_OFFSET) | (~whole & 1 << STEP_WIDE) |
           (~mask_if(is_short) & 1 << STEP_SHORT_PARTS);
}

/* ---- Multiples of a unit, in float32 and float64. A magnitude is all a float's bits but its sign. ---- */

QEM_INLINE u64 magnitude_of(ValueType type, Value value) {
    u64 high = value.word & magnitude_mask(type);
    return type.item_bytes == 8 ? high << 32 | value.rest : high;
}

QEM_INLINE double real_of(ValueType type, u64 bits) {
    Float32 narrow;
    Float64 wide;
    narrow.bits = (u32)bits, wide.bits = bits;
    return type.item_bytes == 8 ? wide.real : narrow.real;
}

QEM_INLINE u64 bits_of(ValueType type, double real) {
    Float32 narrow = {(float)real};
    Float64 wide = {real};
    return type.item_bytes == 8 ? wide.bits : narrow.bits;
}

/* Returns a value's size, or 0 if its exponent field is below 32, or 64 for float64. So no size, no
 * difference of two sizes and no 65,535th part of one is subnormal. */
QEM_INLINE double size_of(ValueType type, Value value) {
    u64 magnitude = magnitude_of(type, value), exponent_step = bits_of(type, 2) - bits_of(type, 1);
    return real_of(type, magnitude & (0 - (u64)(magnitude >= 8 * type.item_bytes * exponent_step)));
}

/* Returns the bits of count * unit. The exponent is added apart, so no unit makes the device compute a NaN,
 * whose bits it could choose. */
QEM_INLINE u64 multiple_of(ValueType type, u64 unit, i32 count) {
    u64 one = bits_of(type, 1), scaled = one | (unit & (bits_of(type, 2) - one - 1));
    u64 product = bits_of(type, real_of(type, scaled) * count) + unit - scaled;
    Value nan = {usual_nan_of(type), 0};
    u64 is_nan = 0 - (u64)(count == NAN_LANE), is_zero = 0 - (u64)(count == 0);
    return (product & ~is_nan & ~is_zero) | (magnitude_of(type, nan) & is_nan);
}

/* Returns the nearest whole number of units, or NAN_LANE if there is none below that. */
QEM_INLINE i32 units_in(double size, double unit) {
    double count = size / unit + 0.5;
    return (i32)(count < NAN_LANE ? count : NAN_LANE);
}

/* A value as a count of units, and the last places to add to their product: 0, -1, 1, -2 as 0, 1, 2, 3. */
typedef struct {
    i32 count;
    u64 correction;
} Multiple;

QEM_INLINE Multiple as_multiple(ValueType type, u64 unit, Value value) {
    i32 count = units_in(size_of(type, value), real_of(type, unit));
    u64 places = magnitude_of(type, value) - multiple_of(type, unit, count);
    Multiple multiple = {count, places << 1 ^ (0 - (places >> 63))};
    return multiple;
}

/* Counts of successive frames differ by 1 sooner or later, which tells a pixel's unit roughly. The least
 * value then tells it to the last place or so. A search starts from NOTHING_SEEN, and a `previous` of 0. */
#define NOTHING_SEEN 0x1p1023

QEM_INLINE double least_positive(double least, double other) {
    return (other > 0) & (other < least) ? other : least;
}

QEM_INLINE void search_unit(ValueType type, Value value, double *previous, double *least, double *gap) {
    double size = size_of(type, value);
    Float64 change = {size - *previous};
    change.bits &= ~0ull >> 1;
    *least = least_positive(*least, size);
    *gap = least_positive(*gap, change.real);
    *previous = size;
}

/* Returns the unit that a search has found, or 0. The values have yet to be checked against it. */
QEM_INLINE u64 unit_found(ValueType type, double least, double gap) {
    return least < NOTHING_SEEN ? bits_of(type, least / units_in(least, QEM_MIN(gap, least))) : 0;
}

/* ---- The steps ---- */

/* Steps of one shape make equally many lanes, by the same code. A shape is named after one of its steps. */
QEM_INLINE u32 shape_of(u32 step) {
    if (step == STEP_WIDE || step == STEP_MULTIPLE) return step;
    return step <= STEP_OFFSET ? STEP_COUNT : STEP_PARTS;
}

QEM_INLINE u32 lanes_in_shape(ValueType type, u32 shape) {
    if (shape == STEP_MULTIPLE) return 2 + type.item_bytes / 2;
    return shape == STEP_COUNT ? 1 : shape == STEP_WIDE ? 2 : type.item_bytes / 2 + type.is_float;
}

/* Returns 16 low bits of a fraction as a lane, or a lane as those bits. STEP_SHORT_PARTS reverses them: a
 * fraction that ends in zeros then gives small lanes, and those cost no raw bits. */
QEM_INLINE u32 low_part(u32 bits, u32 step) {
    u32 reversed = (bits >> 1 & 0x5555) | (bits & 0x5555) << 1;
    reversed = (reversed >> 2 & 0x3333) | (reversed & 0x3333) << 2;
    reversed = (reversed >> 4 & 0x0f0f) | (reversed & 0x0f0f) << 4;
    reversed = (reversed >> 8 & 0x00ff) | (reversed & 0x00ff) << 8;
    return select_by(mask_if(step == STEP_SHORT_PARTS), reversed, bits & 0xffff);
}

/* Only STEP_MULTIPLE has a `unit`. */
QEM_INLINE void take_step(ValueType type, u32 shape, u32 step, u64 unit, Value value, u16 *lanes) {
    u32 number = number_of_value(type, value);
    if (shape == STEP_COUNT) {
        u32 is_nan = mask_if(type.is_float && value.word == usual_nan_of(type));
        lanes[0] = (u16)select_by(mask_if(step == STEP_OFFSET), number + LANE_OFFSET, number | is_nan);
    } else if (shape == STEP_WIDE) {
        lanes[0] = (u16)(number + WIDE_OFFSET);
        lanes[1] = (u16)((number + WIDE_OFFSET) >> 16);
    } else if (shape == STEP_MULTIPLE) {
        Multiple multiple = as_multiple(type, unit, value);
        lanes[0] = (u16)multiple.count;
        lanes[1] = (u16)(multiple.correction << 1 | value.word >> 31);
        lanes[2] = (u16)unit, lanes[3] = (u16)(unit >> 16);
        if (type.item_bytes == 8) lanes[4] = (u16)(unit >> 32), lanes[5] = (u16)(unit >> 48);
    } else if (!type.is_float) {
        lanes[0] = (u16)value.word;
        if (type.item_bytes >= 4) lanes[1] = (u16)(value.word >> 16);
        if (type.item_bytes == 8) lanes[2] = (u16)value.rest, lanes[3] = (u16)(value.rest >> 16);
    } else {
        u32 low_bits = type.item_bytes >= 4 ? 16 : 0, sign = value.word >> (type.word_bits - 1);
        u32 fraction = value.word & ~(~0u << type.fraction_bits);
        lanes[0] = (u16)((value.word & magnitude_mask(type)) >> type.fraction_bits);
        lanes[1] = (u16)((sign << type.fraction_bits | fraction) >> low_bits);
        if (type.item_bytes >= 4) lanes[2] = (u16)low_part(fraction, step);
        if (type.item_bytes == 8) {
            lanes[3] = (u16)low_part(value.rest >> 16, step);
            lanes[4] = (u16)low_part(value.rest, step);
        }
    }
}

/* Lanes that no value gives still decode, to the same value on every device. */
QEM_INLINE Value undo_step(ValueType type, u32 shape, u32 step, const u16 *lanes) {
    Value value = {lanes[0], 0};
    if (shape == STEP_COUNT) {
        u32 number = lanes[0] - (mask_if(step == STEP_OFFSET) & LANE_OFFSET);
        value = value_of_number(type, number);
        value.word = select_by(mask_if(type.is_float && number == NAN_LANE), usual_nan_of(type), value.word);
    } else if (shape == STEP_WIDE) {
        value = value_of_number(type, (lanes[0] | (u32)lanes[1] << 16) - WIDE_OFFSET);
    } else if (shape == STEP_MULTIPLE) {
        u64 unit = lanes[2] | (u32)lanes[3] << 16, correction = lanes[1] >> 1;
        if (type.item_bytes == 8) unit |= (u64)(lanes[4] | (u32)lanes[5] << 16) << 32;
        u64 magnitude = multiple_of(type, unit, lanes[0]) + (correction >> 1 ^ (0 - correction % 2));
        value.word = (u32)(type.item_bytes == 8 ? magnitude >> 32 : magnitude) & magnitude_mask(type);
        value.word |= (u32)lanes[1] << 31;
        if (type.item_bytes == 8) value.rest = (u32)magnitude;
    } else if (!type.is_float) {
        if (type.item_bytes >= 4) value.word |= (u32)lanes[1] << 16;
        if (type.item_bytes == 8) value.rest = lanes[2] | (u32)lanes[3] << 16;
    } else {
        u32 high = type.item_bytes >= 4 ? (u32)lanes[1] << 16 | low_part(lanes[2], step) : lanes[1];
        value.word = (high >> type.fraction_bits & 1) << (type.word_bits - 1) |
                     ((u32)lanes[0] << type.fraction_bits & magnitude_mask(type)) |
                     (high & ~(~0u << type.fraction_bits));
        if (type.item_bytes == 8) value.rest = low_part(lanes[3], step) << 16 | low_part(lanes[4], step);
    }
    return value;
}

#endif
