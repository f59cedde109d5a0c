/* Parses and answers a DNS query, as a workload sends it to the guest. */
#include "../../native/guest/dns.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct query query = {.size = size < DNS_PACKET ? size : DNS_PACKET};
    memcpy(query.packet, data, query.size);
    if (!dns_parse_query(&query)) return 0;
    size_t length = dns_make_answer(&query, DNS_NO_ERROR);
    if (length > DNS_PACKET) abort();
    uint32_t address = 0;
    for (size_t i = length - 4; i < length; i++) address = address << 8 | query.packet[i];
    if (query.type == 1 && strcmp(dns_name_of(address), query.name)) abort();
    return 0;
}
