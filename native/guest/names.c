#include "names.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "../common/system.h"

enum { HEADER = 12, TYPE_A = 1, MOST_NAMES = 4096, ADDRESSES = (1 << 17) - 3 };
static const uint32_t FIRST_ADDRESS = 0xc6120002; /* 198.18.0.2 */

/* The oldest gives way. Its address is not given out again until all others have been. */
static struct stand_in {
    char *name;
    uint32_t address;
} known[MOST_NAMES];
static size_t given;

static uint32_t stand_in_for(const char *name) {
    for (size_t i = 0; i < LESSER(given, MOST_NAMES); i++)
        if (!strcmp(known[i].name, name)) return known[i].address;
    struct stand_in *entry = &known[given % MOST_NAMES];
    free(entry->name);
    *entry = (struct stand_in){duplicate(name), FIRST_ADDRESS + (uint32_t)(given++ % ADDRESSES)};
    return entry->address;
}

const char *name_behind(uint32_t address) {
    for (size_t i = 0; i < LESSER(given, MOST_NAMES); i++)
        if (known[i].address == address) return known[i].name;
    return "";
}

bool question_read(struct question *question) {
    const uint8_t *packet = question->packet;
    size_t at = HEADER, length = 0;
    if (question->size < HEADER || packet[2] & 0xf8 || packet[4] != 0 || packet[5] != 1) return false;
    for (size_t label; at < question->size && (label = packet[at]) != 0; at += label + 1) {
        if (label > 63 || at + label >= question->size || length + label + 1 >= sizeof question->name) return false;
        if (length) question->name[length++] = '.';
        for (size_t i = 1; i <= label; i++) {
            int each = packet[at + i];
            question->name[length++] = isalnum(each) || each == '-' || each == '_' ? (char)tolower(each) : '?';
        }
    }
    if (at + 5 > question->size) return false;
    question->name[length] = '\0';
    question->type = (uint16_t)(packet[at + 1] << 8 | packet[at + 2]);
    question->size = at + 5;
    return true;
}

size_t question_answer(struct question *question, uint8_t code) {
    uint8_t *packet = question->packet;
    packet[2] = (uint8_t)(0x80 | (packet[2] & 1));
    packet[3] = (uint8_t)(0x80 | (code & 15));
    memset(packet + 6, 0, 6);
    if (code != DNS_NO_ERROR || question->type != TYPE_A) return question->size;
    /* For the question's name: type A, class IN, five seconds to live, four bytes. */
    static const uint8_t record[] = {0xc0, HEADER, 0, TYPE_A, 0, 1, 0, 0, 0, 5, 0, 4};
    uint32_t address = stand_in_for(question->name);
    uint8_t *end = mempcpy(packet + question->size, record, sizeof record);
    for (int shift = 24; shift >= 0; shift -= 8) *end++ = (uint8_t)(address >> shift);
    packet[7] = 1;
    return (size_t)(end - packet);
}
