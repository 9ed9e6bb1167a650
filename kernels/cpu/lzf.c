/* LZF, the compressor that h5py brings along. A control byte starts a run of literals, or a match:
 *
 *   000LLLLL            L + 1 literals
 *   LLLDDDDD DDDDDDDD   L + 2 bytes from D + 1 back; if L is 7, a byte to add to it comes between
 */
#include "kernels.h"

i64 decode_lzf(const u8 *input, u64 input_bytes, u8 *output, u64 output_bytes) {
    u64 consumed = 0, produced = 0;
    while (consumed < input_bytes) {
        u64 control = input[consumed++], length = control >> 5;
        const u8 *source = input + consumed;
        if (!length) {
            length = control + 1;
            if (length > input_bytes - consumed) return 0;
            consumed += length;
        } else {
            if (input_bytes - consumed < 1u + (length == 7)) return 0;
            length += 2 + (length == 7 ? input[consumed++] : 0);
            u64 distance = ((control & 31) << 8 | input[consumed++]) + 1;
            if (distance > produced) return 0;
            source = output + produced - distance;
        }
        if (length > output_bytes - produced) return 0;
        for (u64 i = 0; i < length; i++) output[produced++] = source[i];
    }
    return produced == output_bytes ? KERNEL_OK : 0;
}
