"""Reads and writes safetensors without that package, and without numpy."""

import ctypes
import json
from array import array

_DTYPES = {"torch.bfloat16": "BF16", "torch.int64": "I64"}


def read_floats(path):
    """Flat arrays by name, from a file of float32 tensors."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    arrays = {}
    for name, entry in header.items():
        assert entry["dtype"] == "F32", f"{name} of {path} is {entry['dtype']}"
        begin, end = entry["data_offsets"]
        arrays[name] = array("f", content[start + begin : start + end])
    return arrays


def write_tensors(tensors, path):
    header, offset = {}, 0
    for name, tensor in tensors.items():
        offsets = [offset, offset := offset + tensor.nbytes]
        dtype = _DTYPES[str(tensor.dtype)]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            dense = tensor.detach().cpu().contiguous()
            file.write((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
