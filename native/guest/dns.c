#include "dns.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "../common/system.h"

enum { HEADER = 12, TYPE_A = 1, MAX_NAMES = 4096, ADDRESSES = (1 << 17) - 3 };
static const uint32_t FIRST_ADDRESS = 0xc6120002; /* This is 198.18.0.2. */

/* The oldest entry is evicted first. Its address is not reused until all others have been. */
static struct stand_in {
    char *name;
    uint32_t address;
} known[MAX_NAMES];
static size_t given;

static uint32_t stand_in_for(const char *name) {
    for (size_t i = 0; i < MIN(given, MAX_NAMES); i++)
        if (!strcmp(known[i].name, name)) return known[i].address;
    struct stand_in *entry = &known[given % MAX_NAMES];
    free(entry->name);
    *entry = (struct stand_in){duplicate(name), FIRST_ADDRESS + (uint32_t)(given++ % ADDRESSES)};
    return entry->address;
}

const char *dns_name_of(uint32_t address) {
    for (size_t i = 0; i < MIN(given, MAX_NAMES); i++)
        if (known[i].address == address) return known[i].name;
    return "";
}

bool dns_parse_query(struct query *query) {
    const uint8_t *packet = query->packet;
    size_t at = HEADER, length = 0;
    if (query->size < HEADER || packet[2] & 0xf8 || packet[4] != 0 || packet[5] != 1) return false;
    for (size_t label; at < query->size && (label = packet[at]) != 0; at += label + 1) {
        if (label > 63 || at + label >= query->size || length + label + 1 >= sizeof query->name) return false;
        if (length) query->name[length++] = '.';
        for (size_t i = 1; i <= label; i++) {
            int each = packet[at + i];
            query->name[length++] = isalnum(each) || each == '-' || each == '_' ? (char)tolower(each) : '?';
        }
    }
    if (at + 5 > query->size) return false;
    query->name[length] = '\0';
    query->type = (uint16_t)(packet[at + 1] << 8 | packet[at + 2]);
    query->size = at + 5;
    return true;
}

size_t dns_make_answer(struct query *query, uint8_t code) {
    uint8_t *packet = query->packet;
    packet[2] = (uint8_t)(0x80 | (packet[2] & 1));
    packet[3] = (uint8_t)(0x80 | (code & 15));
    memset(packet + 6, 0, 6);
    if (code != DNS_NO_ERROR || query->type != TYPE_A) return query->size;
    /* The record is for the question's name, with type A, class IN, a TTL of five seconds and four bytes of data. */
    static const uint8_t record[] = {0xc0, HEADER, 0, TYPE_A, 0, 1, 0, 0, 0, 5, 0, 4};
    uint32_t address = stand_in_for(query->name);
    uint8_t *end = mempcpy(packet + query->size, record, sizeof record);
    for (int shift = 24; shift >= 0; shift -= 8) *end++ = (uint8_t)(address >> shift);
    packet[7] = 1;
    return (size_t)(end - packet);
}
