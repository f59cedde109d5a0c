/* A DNS query, as a workload sends it to the guest. */
#include "../../native/guest/names.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct question question = {.size = size < DNS_PACKET ? size : DNS_PACKET};
    memcpy(question.packet, data, question.size);
    if (!question_read(&question)) return 0;
    size_t length = question_answer(&question, DNS_NO_ERROR);
    if (length > DNS_PACKET) abort();
    uint32_t address = 0;
    for (size_t i = length - 4; i < length; i++) address = address << 8 | question.packet[i];
    if (question.type == 1 && strcmp(name_behind(address), question.name)) abort();
    return 0;
}
