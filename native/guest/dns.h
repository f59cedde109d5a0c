/* Parses and answers DNS queries, with stand-in addresses in place of those outside its stack. */
#ifndef SANDYARD_DNS_H
#define SANDYARD_DNS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { DNS_PACKET = 512, DNS_NO_ERROR = 0, DNS_SERVER_FAILURE = 2 };

struct query {
    uint8_t packet[DNS_PACKET];
    size_t size;
    uint16_t type;
    char name[256];
};

/* Parses `packet` and `size`, which are untrusted, into the other fields, and cuts off what follows the question. */
bool dns_parse_query(struct query *query);

/* Takes the names of a stack, as pairs of a name and an address, with spaces between all the words. */
void dns_add_names(const char *pairs);

/* Returns whether the query is for one of those names. They need no server, and get their real addresses. */
bool dns_is_in_stack(const struct query *query);

/* Turns `packet` into the answer, and returns its size. */
size_t dns_make_answer(struct query *query, uint8_t code);

/* Returns the name that an address stands in for, or an empty string. The address is in the host's byte order. */
const char *dns_name_of(uint32_t address);

#endif
