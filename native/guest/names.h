/* DNS messages, and the stand-in addresses that are given out in place of real ones. */
#ifndef SANDYARD_NAMES_H
#define SANDYARD_NAMES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { DNS_PACKET = 512, DNS_NO_ERROR = 0, DNS_SERVER_FAILURE = 2 };

struct question {
    uint8_t packet[DNS_PACKET];
    size_t size;
    uint16_t type;
    char name[256];
};

/* Fills in the rest from `packet` and `size`, which the workload chose, and cuts off what follows the question. */
bool question_read(struct question *question);

/* Turns `packet` into the answer, and returns its size. */
size_t question_answer(struct question *question, uint8_t code);

/* Empty if it stands for none. The address is in the host's byte order. */
const char *name_behind(uint32_t address);

#endif
