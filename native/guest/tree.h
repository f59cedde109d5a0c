/* The tree stream of docs/protocol.md: entries in depth-first order, each with its depth and name. */
#ifndef SANDYARD_TREE_H
#define SANDYARD_TREE_H

#include <stdint.h>

enum {
    ENTRY_HEADER = 21, /* u8 kind, u32 depth, u32 mode, i64 mtime in ns, u16 name size, u16 target size */
    KIND_END = 'e',
};

#define KEEP_MODE UINT32_MAX /* that of the file being replaced, else 0644 */
#define TIME_NOW INT64_MIN

#endif
