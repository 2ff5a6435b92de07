"""The structures of the stored (uncompressed) zip64 subset that torch.save uses.

A zip is its records, each as a local header, the data and a descriptor; then the directory, with an entry for each
record; then the end records, which say where the directory is.
"""

import struct

# Signature, version needed, flags, method, time, date, CRC, compressed size, size, name's length, extra's length.
LOCAL_HEADER = struct.Struct("<4s5H3I2H")
LOCAL_SIGNATURE = b"PK\3\4"

# The CRC and the two sizes follow.
DESCRIPTOR_SIGNATURE = b"PK\7\x08"
CRC = struct.Struct("<I")

# A directory entry, before its CRC: signature, version made by, version needed, flags, method, time, date.
ENTRY_HEAD = struct.Struct("<4s6H")
# After its CRC: compressed size, size, the lengths of name, extra and comment, disk, two attributes, header's offset.
ENTRY_TAIL = struct.Struct("<2I5H2I")
ENTRY_SIGNATURE = b"PK\1\2"

# Signature, own size, two versions, two disk numbers, entries on this disk, entries, directory's size, its offset.
END64 = struct.Struct("<4sQ2H2I4Q")
END64_SIGNATURE = b"PK\6\6"

# Signature, disk number, END64's offset, number of disks.
LOCATOR = struct.Struct("<4sIQI")
LOCATOR_SIGNATURE = b"PK\6\7"

# Signature, two disk numbers, entries on this disk, entries, directory's size, its offset, comment's length.
END = struct.Struct("<4s4H2IH")
END_SIGNATURE = b"PK\5\6"

# An extra field starts with its id and the length of its data.
EXTRA_HEADER = struct.Struct("<2H")
ZIP64_EXTRA_ID = 1
SEE_ZIP64 = 0xFFFFFFFF  # in a 32-bit field: the value is in the zip64 extra field
