"""Small valid images, and PDFs of any size."""

import base64
import struct
import zlib

# Each has one pixel.
GIF = base64.b64decode("R0lGODlhAQABAIAAAP///wAAACH5BAEAAAAALAAAAAABAAEAAAICRAEAOw==")
WEBP = base64.b64decode("UklGRhoAAABXRUJQVlA4TA0AAAAvAAAAEAcQERGIiP4HAA==")
JPEG = bytes.fromhex(
    "ffd8"
    f"ffdb 0043 00 {'01' * 64}"  # The quantization table.
    "ffc0 000b 08 0001 0001 01 011100"  # A frame with one component.
    f"ffc4 0014 00 01 {'00' * 16} ffc4 0014 10 01 {'00' * 16}"  # Two Huffman tables with one code each.
    "ffda 0008 01 0100 003f00 3f"  # A scan of one block whose coefficients are zero.
    "ffd9"
)
PDF_HEADER = b"%PDF-1.7\n"


def build_png(width: int = 1, height: int = 1) -> bytes:
    """Returns a black greyscale image."""

    def build_chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = build_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = build_chunk(b"IDAT", zlib.compress(bytes((width + 1) * height)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + build_chunk(b"IEND", b"")


def build_pdf(size: int = 1000) -> bytes:
    """Returns a PDF of one empty page, which is padded to `size` bytes after its header."""
    start = size - len(_build_pdf_body(0))
    return PDF_HEADER.ljust(start, b"\0") + _build_pdf_body(start).encode()


def build_pdf_command(path: str, size: int) -> str:
    """Returns a shell command that writes `build_pdf(size)` to `path`."""
    start = size - len(_build_pdf_body(0))
    return (
        f"printf %s '{PDF_HEADER.decode()}' >{path}; truncate --size {start} {path}; "
        f"printf %s '{_build_pdf_body(start)}' >>{path}"
    )


def _build_pdf_body(start: int) -> str:
    """Every offset has ten digits, so the length does not depend on `start`."""
    objects = [
        "/Type/Catalog/Pages 2 0 R",
        "/Type/Pages/Count 1/Kids[3 0 R]",
        "/Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]",
    ]
    body, xref = "", "xref\n0 4\n0000000000 65535 f \n"
    for number, entries in enumerate(objects, start=1):
        xref += f"{start + len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n<<{entries}>>\nendobj\n"
    return f"{body}{xref}trailer\n<</Size 4/Root 1 0 R>>\nstartxref\n{start + len(body):010}\n%%EOF\n"
