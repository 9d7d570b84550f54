"""The content of the repository that the read tests share."""

from settleq.protocol.reads import MAX_FILE_BYTES

FILES = {
    "Src/Deep/Name.py": "",
    "lib/.hidden.py": "",
    "lib/a.py": "one\n\tneedle\nthree\nneedle\nfive\nsix\nseven\nneedle\n",
    "lib/b.ts": "needle\n",
    "lib/deep/c.py": "needle\n",
    "lib/[id]/é.tsx": "",
    "setup.py": "",
    "text/bom.txt": "\ufefffirst\r\nsecond\r\n",
    "text/café": "",
    "text/controls.txt": "a\fb\u2028c\x85d\x1b[2J\nmarker\n",
    "text/crlf.cs": "using A;\r\nusing B;\r\n",
    "text/latin1.c": b"// caf\xe9\nint limit = 1;\n",
    "text/utf16.txt": "wide é\r\n".encode("utf-16"),
    "long/column.txt": f"{'é' * 450}needle{'x' * 1000}\n",
    "long/line.txt": f"first\n{'語é' * 30_000}\nlast",
    "long/lines.txt": "".join(f"line {number}\n" for number in range(1, 2501)),
    "opaque/image": b"needle\xff\0",
    "opaque/large.bin": b"\0" * (MAX_FILE_BYTES + 1),
    "opaque/large.txt": b"x" * (MAX_FILE_BYTES + 1),
    **{f"many/{index:03}{'語' * 80}": f"{'語' * 300}\n" for index in range(300)},
}
