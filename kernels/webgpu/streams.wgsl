// What the standard streams fix, as in ../streams.h.

const RANS_ROWS = 64u;
const RANS_ESCAPE = 32u;
const RANS_SYMBOLS = 33u;
const RANS_SCALE_BITS = 10u;
const RANS_SLOTS = 1024u;
const RANS_LOWEST_STATE = 0x800000u;
const RANS_LIMIT_SHIFT = 21u;

const MODEL_SPARSE = 252u;
const MODEL_ZERO = 253u;
const MODEL_RAW = 254u;
const MODEL_CONSTANT = 255u;
const SPARSE_LARGEST = 128u;

// The words at which the members of RansTables start.
const SYMBOLS = 2u * RANS_ROWS;
const SLOT_STEPS = SYMBOLS + 2u * RANS_ROWS * RANS_SYMBOLS + RANS_ROWS * RANS_SLOTS / 4u;
