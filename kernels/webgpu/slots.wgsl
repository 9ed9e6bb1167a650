// Writing a stream backwards from the end of its slot, which is a whole number of words.

var<storage, read_write> slots: array<u32>;
var<storage, read_write> codes: array<u32>;

var<private> slot_end: u32;
var<private> head: u32;
var<private> pending: u32;

fn start_stream(stream: u32) {
    slot_end = (stream + 1u) * job.slot_bytes;
    head = slot_end;
}

fn stream_bytes() -> u32 { return slot_end - head; }

fn put_byte(value: u32) {
    pending = (pending << 8u) | (value & 0xffu);
    head--;
    if head % 4u == 0u { slots_set(head / 4u, pending); }
}

fn put_u16(value: u32) {
    put_byte(value >> 8u);
    put_byte(value);
}

fn finish_stream(stream: u32, model: u32) {
    if head % 4u != 0u { slots_set(head / 4u, pending << (head % 4u * 8u)); }
    codes_set(stream, stream_code(stream_bytes(), model));
}
