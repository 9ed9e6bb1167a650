/* The vector kernels, compiled for the instruction set of the file that includes this one (see vectors.h). */
#include "vector_compact.h"
#include "vector_standard.h"
#include "vector_sums.h"
#include "vector_unshuffle.h"

const GroupKernels VECTOR_KERNELS = {encode_standard_group, decode_standard_group, encode_compact_group,
                                     decode_compact_group, unshuffle_strips, weigh_rows, total_lanes};
