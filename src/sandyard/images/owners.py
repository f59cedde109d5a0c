"""How the user and group IDs of a sandbox's files are numbered on disk.

The programs that pack and unpack layers load this, so it imports only the standard library.
"""

import struct

from sandyard.model.attributes import FILE_CAPABILITIES, Xattrs, map_acl_ids

LOW_IDS, NOBODY = 65536, 65534
# Where sandboxes have the IDs from LOW_IDS up to ALL_IDS too, the host knows those by adding HIGH_OFFSET. No host
# gives out that half of its IDs, but for the last few, and it is too small to give each sandbox a part of its own.
ALL_IDS, HIGH_OFFSET = 0x7FFF0000, 0x80000000
# Elsewhere the image's USER takes the place of these, if its IDs are higher. apt needs the group 65534.
SPARE_USER, SPARE_GROUP = 65534, 65533

_PLAIN, _NAMESPACED = b"\x02", b"\x03"  # the revisions of a file's capabilities, in the fourth byte
_PLAIN_SIZE = 20


def on_disk(number: int, first_id: int, id_count: int) -> int:
    """Return the ID on disk of a sandbox's ID, given that of its root. One that it does not have becomes `nobody`."""
    if not 0 <= number < id_count:
        return first_id + NOBODY
    return number + (HIGH_OFFSET if first_id and number >= LOW_IDS else first_id)


def in_sandbox(number: int, first_id: int) -> int:
    return number - HIGH_OFFSET if number >= HIGH_OFFSET else max(number - first_id, 0)


def plain_capabilities(value: bytes) -> bytes:
    """Return a file's capabilities as an image has them, without the ID of the root who set them."""
    return value[:3] + _PLAIN + value[4:_PLAIN_SIZE] if value[3:4] == _NAMESPACED else value


def xattrs_on_disk(xattrs: Xattrs, first_id: int, id_count: int) -> Xattrs:
    """Renumber the IDs in ACLs, and make file capabilities hold only for the sandboxes' root."""
    xattrs = map_acl_ids(xattrs, lambda number: on_disk(number, first_id, id_count))
    if first_id and (value := xattrs.get(FILE_CAPABILITIES)):
        xattrs[FILE_CAPABILITIES] = value[:3] + _NAMESPACED + value[4:] + struct.pack("<I", first_id)
    return xattrs
