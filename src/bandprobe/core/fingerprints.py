"""Short hashes that tell whether weights, data or code have changed."""

import hashlib
import zlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def fingerprint(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            part = part.detach().dequantize() if part.is_quantized else part.detach().to_dense()
            part = part.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        digest.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
    return digest.hexdigest()[:16]


def row_digests(images: Tensor) -> Tensor:
    """A whole number for each image, by which repeated ones are known."""
    rows = images.detach().cpu().contiguous().flatten(1).numpy()
    return torch.tensor([zlib.crc32(row) << 31 ^ zlib.adler32(row) for row in rows])
