#include "dns.h"

#include <arpa/inet.h>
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

static struct stand_in *in_stack;
static size_t in_stack_count;

void dns_add_names(const char *pairs) {
    char *rest = duplicate(pairs);
    struct in_addr address;
    for (char *name, *text; (name = strsep(&rest, " ")) && (text = strsep(&rest, " ")) && inet_aton(text, &address);) {
        in_stack = reallocate(in_stack, (in_stack_count + 1) * sizeof *in_stack);
        in_stack[in_stack_count++] = (struct stand_in){name, ntohl(address.s_addr)};
    }
}

bool dns_is_in_stack(const struct query *query) {
    for (size_t i = 0; i < in_stack_count; i++)
        if (!strcmp(in_stack[i].name, query->name)) return true;
    return false;
}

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

/* Appends a record for the question's name, with type A, class IN and a TTL of five seconds, if there is room. */
static size_t add_record(uint8_t *packet, size_t size, uint32_t address) {
    static const uint8_t record[] = {0xc0, HEADER, 0, TYPE_A, 0, 1, 0, 0, 0, 5, 0, 4};
    if (size + sizeof record + sizeof address > DNS_PACKET) return size;
    uint8_t *end = mempcpy(packet + size, record, sizeof record);
    for (int shift = 24; shift >= 0; shift -= 8) *end++ = (uint8_t)(address >> shift);
    packet[7]++;
    return (size_t)(end - packet);
}

size_t dns_make_answer(struct query *query, uint8_t code) {
    uint8_t *packet = query->packet;
    size_t size = query->size;
    packet[2] = (uint8_t)(0x80 | (packet[2] & 1));
    packet[3] = (uint8_t)(0x80 | (code & 15));
    memset(packet + 6, 0, 6);
    if (code != DNS_NO_ERROR || query->type != TYPE_A) return size;
    for (size_t i = 0; i < in_stack_count; i++)
        if (!strcmp(in_stack[i].name, query->name)) size = add_record(packet, size, in_stack[i].address);
    return packet[7] ? size : add_record(packet, size, stand_in_for(query->name));
}
