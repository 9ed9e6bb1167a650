"""The codecs, which turn counts into the bytes of a chunk and back.

A module here lists its codecs in `CODECS`. Four words are used throughout. A *lane* is one of the uint16
values that stand for a frame: a pixel's count, or 16 bits of a wider one. A *block* is the consecutive
frames that are coded together. A *stream* is the coded values of one lane in one block. A *field* is a
detector tile whose sum is stored for every frame; its bit-packed sums in one block are a stream too.
"""
