/* The tree stream of docs/protocol.md has entries in depth-first order, each with its depth and name. */
#ifndef SANDYARD_TREE_H
#define SANDYARD_TREE_H

#include <stdint.h>

enum {
    ENTRY_HEADER = 21, /* It holds u8 kind, u32 depth, u32 mode, i64 mtime in ns, u16 name size and u16 target size. */
    KIND_END = 'e',
};

#define KEEP_MODE UINT32_MAX /* This keeps the mode of the file being replaced. A new file gets 0644. */
#define TIME_NOW INT64_MIN

#endif
