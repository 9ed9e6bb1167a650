"""Small files as other detectors and programs write them."""

import struct
from datetime import datetime, timedelta

import h5py
import numpy as np
from layouts import edit, flat


def write_merlin(path, data, depth=12, header=None, pause_every=0, kind=None):
    """`header` has the .hdr's lines. By default it gives the shape of 4D `data`."""
    frames, start = flat(data), datetime(2024, 7, 2, 11, 46, 44)
    bits, is_quad = {1: 8, 6: 8, 12: 16, 24: 32}[depth], frames.shape[2] > 256
    size, chips, assembly = (768, 4, "2x2") if is_quad else (384, 1, "1x1")
    with path.open("wb") as file:
        for number, frame in enumerate(frames):
            pauses = number // pause_every if pause_every else 0
            moment = start + timedelta(microseconds=1000 * number + 40 * pauses)
            line = (
                f"MQ1,{number + 1:06},{size:05},{chips:02},{frame.shape[1]:04},{frame.shape[0]:04},"
                f"{kind or f'U{bits:02}'},   {assembly},01,{moment:%F %T.%f},0.001000,0,0,0,3RX,MQ1A,"
                f"{moment:%FT%T.%f}{number % 20:03}Z,500000ns,{depth},"
            )
            file.write(line.encode().ljust(size, b"\0") + frame[::-1].astype(f">u{bits // 8}").tobytes())
    header = {"ScanX": data.shape[1], "ScanY": data.shape[0]} if header is None else header
    lines = {"Frames in Acquisition (Number)": len(frames), "Frames per Trigger (Number)": 1} | header
    text = "".join(f"{key}:\t{value}\r\n" for key, value in lines.items())
    path.with_suffix(".hdr").write_bytes(f"HDR,\t\r\n{text}End\t".encode().ljust(2048))
    return path


def write_empad(path, data):
    """`path` is the .xml, and the frames are 128x128."""
    raw = path.with_name(f"scan_x{data.shape[1]}_y{data.shape[0]}.raw")
    footers = np.zeros((*data.shape[:2], 2, 128), np.float32)
    footers[..., 0, 3] = np.arange(data.shape[1]) + 0.5
    np.concatenate([data, footers], axis=2).astype("<f4").tofile(raw)
    path.write_text(
        '<root name="a"><timestamp isoformat="2019-06-06T13:30:00.164675"/>'
        f'<pix_x>{data.shape[1]}</pix_x><pix_y>{data.shape[0]}</pix_y><raw_file filename="{raw.name}"/>'
        "<exposure_time>1</exposure_time><iom_measurements><source.get_voltage>300000.0</source.get_voltage>"
        "<optics.get_cameralength>0.7225</optics.get_cameralength>"
        f"<optics.get_full_scan_field_of_view>[{data.shape[0]}e-10, {data.shape[1]}e-10]"
        "</optics.get_full_scan_field_of_view></iom_measurements></root>"
    )
    return path


def write_dm(path, stored, steps=None, tags=(), others=(), data_type=None):
    """`steps` has a number, a unit and perhaps an origin for each axis. The `others` images come first."""
    number = ">Q" if path.suffix == ".dm4" else ">I"
    codes = {"uint16": (4, 10), "uint32": (5, 11), "float32": (6, 2), "float64": (7, 12)}

    def numbers(*values):
        return b"".join(struct.pack(number, value) for value in values)

    def group(items):
        entries = items.items() if isinstance(items, dict) else [("", item) for item in items]
        return b"\0\0" + numbers(len(entries)) + b"".join(tag(*entry) for entry in entries)

    def tag(name, value):
        if is_group := isinstance(value, dict | list):
            body = group(value)
        else:
            value = np.array([*map(ord, value)], "<u2") if isinstance(value, str) else value
            value = np.asarray(value, {int: "<u4", float: "<f8"}.get(type(value)))
            code = codes[value.dtype.name][0]
            body = b"%%%%" + (numbers(3, 20, code, value.size) if value.ndim else numbers(1, code))
            body += value.tobytes()
        size = numbers(len(body)) if path.suffix == ".dm4" else b""
        return struct.pack(">BH", 20 if is_group else 21, len(name)) + name.encode() + size + body

    def image(values, steps=None, tags=()):
        steps = steps or [(1.0, "")] * values.ndim
        axes = [{"Origin": sum(origin, 0.0), "Scale": step, "Units": unit} for step, unit, *origin in steps]
        data = {
            "Calibrations": {"Dimension": axes[::-1]},
            "Data": np.ascontiguousarray(values),
            "DataType": data_type or codes[values.dtype.name][1],
            "Dimensions": list(values.shape[::-1]),
        }
        return {"ImageData": data, "ImageTags": dict(tags), "Name": "scan"}

    root = group({"ImageList": [*map(image, others), image(stored, steps, tags)], "Last": 1})
    version = struct.pack(">I", int(path.suffix[-1]))
    path.write_bytes(version + numbers(len(root)) + struct.pack(">I", 1) + root + bytes(8))
    return path


def write_mrc(path, data, order="<", extended=b"", version=0):
    """4D `data` is written as a stack of volumes."""
    words, mode = (
        np.zeros(256, f"{order}i4"),
        {"i1": 0, "u1": 0, "i2": 1, "f4": 2, "u2": 6}[data.dtype.str[1:]],
    )
    words[:4], words[7:10] = (*flat(data).shape[::-1], mode), data.shape[:-4:-1]
    words[[22, 23, 27]] = 401 if data.ndim == 4 else 0, len(extended), version
    header = bytearray(words.tobytes())
    header[208:214] = b"MAP " + (b"\x11\x11" if order == ">" else b"DD")
    path.write_bytes(header + extended + data.astype(data.dtype.newbyteorder(order)).tobytes())
    return path


def write_velox(path, frames, **values):
    """An MRC file with an FEI2 record for each frame."""
    places = {"days": 12, "volts": 84, "pixel_x": 156, "pixel_y": 164, "camera_m": 301, "dwell_s": 571}
    places |= {"left": 587, "top": 591, "right": 595, "bottom": 599, "width_m": 603, "height_m": 611}
    record = bytearray(struct.pack("<ii", 888, 2).ljust(888, b"\0"))
    for name, value in values.items():
        struct.pack_into("<i" if isinstance(value, int) else "<d", record, places[name], value)
    content = bytearray(write_mrc(path, frames, extended=bytes(record) * len(frames)).read_bytes())
    content[104:108] = b"FEI2"
    path.write_bytes(content)
    return path


def write_blockfile(path, data):
    (rows, columns, side, _), start = data.shape, 4096
    sizes = (start, start + rows * columns, 131135, side, 0, columns, rows, 0)
    header = struct.pack("<6sHIIIHHHHHddIHId", b"IMGBLO", 258, *sizes, 2.0, 3.0, 200000, 100, 2000, 42339.5)
    records = (b"\xaa\x55" + struct.pack("<I", n) + frame.tobytes() for n, frame in enumerate(flat(data)))
    path.write_bytes(header.ljust(start, b"\0") + data[..., 0, 0].tobytes() + b"".join(records))
    return path


def write_emd(path, stored, axes, first=1, group="signals/scan", **attributes):
    """`axes` has a name, a step and a unit for each."""
    fields = {f"{group}/data": stored} | {f"{group}@{key}": value for key, value in attributes.items()}
    for number, (name, step, unit) in enumerate(axes, first):
        dim = f"{group}/dim{number}"
        fields |= {dim: [1, 1 + step], f"{dim}@name": name, f"{dim}@units": unit}
    return edit(path, fields)


def hyperspy_attributes(axes, signal="Experiments/scan"):
    """`axes` has a name, a step and a unit for each, and whether it navigates."""
    microscope = {"beam_energy": 300.0, "camera_length": 145.0, "convergence_angle": 21.5}
    return {
        **{
            f"{signal}/axis-{index}": dict(zip(("name", "scale", "units", "navigate"), axis, strict=True))
            for index, axis in enumerate(axes)
        },
        f"{signal}/metadata/Acquisition_instrument/TEM": microscope,
        f"{signal}/metadata/General": {"date": "2025-03-04", "time": "05:06:07"},
    }


def write_hspy(path, stored, axes, **storage):
    with h5py.File(path, "w") as file:
        file.create_dataset("Experiments/scan/data", data=stored, **storage)
        for name, attributes in hyperspy_attributes(axes).items():
            file.create_group(name).attrs.update(attributes)
    return path
