/* The parser of an LZ4 block. Every bound is checked here, so callers only copy. */
#ifndef QEM_LZ4_H
#define QEM_LZ4_H

#include "common.h"

typedef struct {
    const u8 *input;
    u32 input_bytes, consumed;
    u32 output_bytes, produced;
} Lz4Parser;

/* Copy `literals` bytes from the input, then `match` bytes from `distance` back in the output. */
typedef struct {
    u32 input_at, output_at;
    u32 literals, match, distance;
} Lz4Sequence;

typedef enum { LZ4_MORE, LZ4_LAST, LZ4_DAMAGED } Lz4Status;

QEM_INLINE bool lz4_read_length(Lz4Parser *parser, u32 *length) {
    if (*length != LZ4_LONG_LENGTH) return true;
    u32 more;
    do {
        /* The second test keeps a long run of 255s from wrapping the length. */
        if (parser->consumed == parser->input_bytes || *length > parser->output_bytes) return false;
        more = parser->input[parser->consumed++];
        *length += more;
    } while (more == 255);
    return true;
}

QEM_INLINE Lz4Status lz4_next(Lz4Parser *parser, Lz4Sequence *sequence) {
    if (parser->consumed == parser->input_bytes) return LZ4_DAMAGED;
    u32 token = parser->input[parser->consumed++];

    u32 literals = token >> 4;
    if (!lz4_read_length(parser, &literals)) return LZ4_DAMAGED;
    if (literals > parser->input_bytes - parser->consumed) return LZ4_DAMAGED;
    if (literals > parser->output_bytes - parser->produced) return LZ4_DAMAGED;
    sequence->input_at = parser->consumed;
    sequence->output_at = parser->produced;
    sequence->literals = literals;
    parser->consumed += literals;
    parser->produced += literals;

    if (parser->input_bytes - parser->consumed < 2) {
        bool whole =
            parser->consumed == parser->input_bytes && parser->produced == parser->output_bytes;
        return whole ? LZ4_LAST : LZ4_DAMAGED;
    }
    u32 distance = load_le16(parser->input + parser->consumed);
    parser->consumed += 2;
    u32 match = token & 15;
    if (!lz4_read_length(parser, &match)) return LZ4_DAMAGED;
    match += LZ4_MIN_MATCH;
    if (distance == 0 || distance > parser->produced) return LZ4_DAMAGED;
    if (match > parser->output_bytes - parser->produced) return LZ4_DAMAGED;
    sequence->match = match;
    sequence->distance = distance;
    parser->produced += match;
    return LZ4_MORE;
}

#endif
