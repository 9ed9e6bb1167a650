/* The decompressors that only copy literals and matches: LZF, BloscLZ, LZ4 and Snappy. */
#include "../lz4.h"
#include "chunks.h"
#include "matches.h"

#define FARTHEST_SHORT_MATCH 8192

/* In LZF a control byte starts a run of literals, or a match:
 *
 *   000LLLLL            L + 1 literals
 *   LLLDDDDD DDDDDDDD   L + 2 bytes from D + 1 back; if L is 7, a byte to add to it comes between
 *
 * BloscLZ adds more bytes to L while they are 255, and two more to D if all its bits are set. Its first
 * control byte is always of literals. */
QEM_INLINE bool decode_controlled(const u8 *input, const u8 *end, u8 *bytes, u64 size, bool is_blosclz) {
    Output output = {bytes, bytes, bytes + size};
    for (const u8 *first = input; input < end;) {
        u32 control = is_blosclz && input == first ? *input & 31 : *input;
        u64 length = control >> 5;
        input++;
        if (!length) {
            if (!put_literals(&output, input, end, control + 1)) return false;
            input += control + 1;
            continue;
        }
        for (bool has_more = length == 7; has_more && input < end; input++) {
            length += *input;
            has_more = is_blosclz && *input == 255;
        }
        if (input == end) return false;
        u32 distance = ((control & 31) << 8 | *input++) + 1;
        if (is_blosclz && distance == FARTHEST_SHORT_MATCH) {
            if (end - input < 2) return false;
            distance += input[0] << 8 | input[1];
            input += 2;
        }
        if (!put_match(&output, distance, length + 2)) return false;
    }
    return output.at == output.end;
}

bool decode_lzf(const u8 *input, u64 input_bytes, u8 *output, u64 output_bytes) {
    return decode_controlled(input, input + input_bytes, output, output_bytes, false);
}

bool decode_blosclz(const u8 *input, u64 input_bytes, u8 *output, u64 output_bytes) {
    return decode_controlled(input, input + input_bytes, output, output_bytes, true);
}

/* Decodes sequences while their lengths fit their tokens and both buffers have room to spare. That is most
 * of them, and takes hardly a check. */
QEM_INLINE void decode_short_sequences(Lz4Parser *parser, u8 *bytes) {
    const u8 *input = parser->input + parser->consumed, *input_end = parser->input + parser->input_bytes;
    u8 *output = bytes + parser->produced, *output_end = bytes + parser->output_bytes;
    while (input_end - input > WILD_COPY && output_end - output > 3 * WILD_COPY) {
        u64 literals = *input >> 4, match = *input & 15;
        u32 distance = load_le16(input + 1 + literals);
        if (literals == LZ4_LONG_LENGTH || match == LZ4_LONG_LENGTH) break;
        if (distance - 1ull >= (u64)(output - bytes) + literals) break;
        memcpy(output, input + 1, 16);
        output += literals, input += literals + 3;
        copy_match(output, distance, (u32)match + LZ4_MIN_MATCH);
        output += match + LZ4_MIN_MATCH;
    }
    parser->consumed = (u32)(input - parser->input), parser->produced = (u32)(output - bytes);
}

bool decode_lz4(const u8 *input, u64 input_bytes, u8 *bytes, u64 output_bytes) {
    if ((input_bytes | output_bytes) >> 31) return false; /* the format's own limit */
    Lz4Parser parser = {input, (u32)input_bytes, 0, (u32)output_bytes, 0};
    for (Output output = {bytes, bytes, bytes + output_bytes};;) {
        decode_short_sequences(&parser, bytes);
        output.at = bytes + parser.produced;
        Lz4Sequence sequence = {0};
        Lz4Status status = lz4_next(&parser, &sequence);
        if (status == LZ4_DAMAGED) return false;
        put_literals(&output, input + sequence.input_at, input + input_bytes, sequence.literals);
        if (status == LZ4_LAST) return true;
        put_match(&output, sequence.distance, sequence.match);
    }
}

/* After the decoded size, in groups of seven bits, each tag is followed by `count` bytes of a number N:
 *
 *   LLLLLL00   L + 1 literals; if L is 60 or more, N + 1 of them
 *   DDDLLL01   L + 4 bytes from 256 D + N back
 *   LLLLLL1x   L + 1 bytes from N back */
bool decode_snappy(const u8 *input, u64 input_bytes, u8 *bytes, u64 output_bytes) {
    const u8 *end = input + input_bytes;
    Output output = {bytes, bytes, bytes + output_bytes};
    while (input < end && *input++ & 128) continue;
    while (input < end) {
        u32 tag = *input++, kind = tag & 3, length = tag >> 2, number = 0;
        u32 count = kind ? 1u << (kind - 1) : length < 60 ? 0 : length - 59;
        if (end - input < count) return false;
        for (u32 i = 0; i < count; i++) number |= (u32)*input++ << 8 * i;
        if (kind == 0) {
            u64 literals = 1ull + (count ? number : length);
            if (!put_literals(&output, input, end, literals)) return false;
            input += literals;
        } else if (kind == 1 ? !put_match(&output, tag >> 5 << 8 | number, length % 8 + 4)
                             : !put_match(&output, number, length + 1)) {
            return false;
        }
    }
    return output.at == output.end;
}
