// The words at which the members of RansTables (../streams.h) start.

const SYMBOLS = 2u * RANS_ROWS;
const SLOT_STEPS = SYMBOLS + 2u * RANS_ROWS * RANS_SYMBOLS + RANS_ROWS * RANS_SLOTS / 4u;
