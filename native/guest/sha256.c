#include "sha256.h"

#include <string.h>

#include "../common/system.h"

/* These are the first 32 bits of the fractions of the square roots, and of the cube roots, of the first primes. */
static const uint32_t INITIAL[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};
static const uint32_t ROUND[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t word, unsigned bits) { return word >> bits | word << (32 - bits); }

static void compress_portably(uint32_t state[8], const uint8_t *block, size_t count) {
    for (; count > 0; count--, block += SHA256_BLOCK) {
        uint32_t w[64];
        for (size_t i = 0; i < 16; i++) {
            const uint8_t *word = block + 4 * i;
            w[i] = (uint32_t)word[0] << 24 | (uint32_t)word[1] << 16 | (uint32_t)word[2] << 8 | word[3];
        }
        for (size_t i = 16; i < 64; i++)
            w[i] = w[i - 16] + (rotate(w[i - 15], 7) ^ rotate(w[i - 15], 18) ^ w[i - 15] >> 3) + w[i - 7] +
                   (rotate(w[i - 2], 17) ^ rotate(w[i - 2], 19) ^ w[i - 2] >> 10);
        uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
        uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
        for (size_t i = 0; i < 64; i++) {
            uint32_t first =
                h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) + ROUND[i] + w[i];
            uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
            h = g;
            g = f;
            f = e;
            e = d + first;
            d = c;
            c = b;
            b = a;
            a = first + second;
        }
        const uint32_t result[] = {a, b, c, d, e, f, g, h};
        for (size_t i = 0; i < 8; i++) state[i] += result[i];
    }
}

#if defined(__x86_64__) && !defined(PORTABLE_SHA256)
#include <cpuid.h>
#include <immintrin.h>

/* The instructions want the state as two vectors, ABEF and CDGH, and do two rounds each. */
__attribute__((target("sha,sse4.1"))) static void compress_in_hardware(uint32_t s[8], const uint8_t *block,
                                                                       size_t count) {
    const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    __m128i abef = _mm_set_epi32((int)s[0], (int)s[1], (int)s[4], (int)s[5]);
    __m128i cdgh = _mm_set_epi32((int)s[2], (int)s[3], (int)s[6], (int)s[7]);
    for (; count > 0; count--, block += SHA256_BLOCK) {
        __m128i w[4], abef_before = abef, cdgh_before = cdgh;
#pragma GCC unroll 16
        for (size_t i = 0; i < 16; i++) {
            if (i < 4) {
                w[i] = _mm_shuffle_epi8(_mm_loadu_si128((const void *)(block + 16 * i)), big_endian);
            } else {
                __m128i partial = _mm_sha256msg1_epu32(w[i % 4], w[(i + 1) % 4]);
                partial = _mm_add_epi32(partial, _mm_alignr_epi8(w[(i + 3) % 4], w[(i + 2) % 4], 4));
                w[i % 4] = _mm_sha256msg2_epu32(partial, w[(i + 3) % 4]);
            }
            __m128i words = _mm_add_epi32(w[i % 4], _mm_loadu_si128((const void *)(ROUND + 4 * i)));
            cdgh = _mm_sha256rnds2_epu32(cdgh, abef, words);
            abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(words, 8));
        }
        abef = _mm_add_epi32(abef, abef_before);
        cdgh = _mm_add_epi32(cdgh, cdgh_before);
    }
    uint32_t lanes[8];
    _mm_storeu_si128((void *)lanes, abef);
    _mm_storeu_si128((void *)(lanes + 4), cdgh);
    static const size_t lane_of[] = {3, 2, 7, 6, 1, 0, 5, 4};
    for (size_t i = 0; i < 8; i++) s[i] = lanes[lane_of[i]];
}

static void compress(uint32_t state[8], const uint8_t *blocks, size_t count) {
    static int has_sha = -1;
    unsigned a, b, c, d;
    if (has_sha < 0) has_sha = __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_SHA;
    if (has_sha) compress_in_hardware(state, blocks, count);
    else compress_portably(state, blocks, count);
}
#else
#define compress compress_portably
#endif

void sha256_start(struct sha256 *hash) {
    memcpy(hash->state, INITIAL, sizeof INITIAL);
    hash->size = 0;
}

void sha256_add(struct sha256 *hash, const void *data, size_t size) {
    for (const uint8_t *next = data; size > 0;) {
        size_t held = hash->size % SHA256_BLOCK;
        size_t taken = MIN(size, SHA256_BLOCK - held);
        if (taken == SHA256_BLOCK) {
            taken = size - size % SHA256_BLOCK;
            compress(hash->state, next, taken / SHA256_BLOCK);
        } else {
            memcpy(hash->block + held, next, taken);
            if (held + taken == SHA256_BLOCK) compress(hash->state, hash->block, 1);
        }
        hash->size += taken;
        next += taken;
        size -= taken;
    }
}

void sha256_finish(struct sha256 *hash, uint8_t digest[SHA256_SIZE]) {
    uint8_t padding[SHA256_BLOCK + 8] = {0x80};
    size_t gap = SHA256_BLOCK - (hash->size + 8) % SHA256_BLOCK;
    for (size_t i = 0; i < 8; i++) padding[gap + i] = (uint8_t)(hash->size * 8 >> (56 - 8 * i));
    sha256_add(hash, padding, gap + 8);
    for (size_t i = 0; i < SHA256_SIZE; i++) digest[i] = (uint8_t)(hash->state[i / 4] >> (24 - 8 * (i % 4)));
}
