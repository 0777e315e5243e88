/* Pixels into a model's input, for compiled.py. */
#include "common.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

enum { BORDER_GREY = 114, OVERREAD = 16 };
enum { BYTES, FP32_PLANES, INT8_HWC4, FP16_HWC4 };

typedef struct {
    uint8_t *memory;
    const uint64_t (*tables)[256]; /* for values that no one gain gives: a channel's, each shifted to its lane */
    int64_t encoding, height, width, pitch;
    int64_t picture_top, picture_bottom; /* the rows outside these hold the border already */
    float gain;
} Input;

typedef struct {
    const uint8_t *pixels;
    int64_t rows, columns, bgr, top, left;
} Picture;

/* RGB or BGR to R, G, B, 0. Spelt out, since compilers find this one shuffle no other way. */
VECTORISED void spread(const uint8_t *restrict in, uint8_t *restrict out, int64_t count, int64_t bgr) {
    const Bytes16 colours = {255, 255, 255, 0, 255, 255, 255, 0, 255, 255, 255, 0, 255, 255, 255, 0};
    for (; count >= 6; count -= 4, in += 12, out += 16) { /* a load reaches into the sixth pixel */
        Bytes16 v;
        memcpy(&v, in, 16);
#define PIXEL(r, g, b) v[r], v[g], v[b], v[0]
        v = colours & (bgr ? (Bytes16){PIXEL(2, 1, 0), PIXEL(5, 4, 3), PIXEL(8, 7, 6), PIXEL(11, 10, 9)}
                           : (Bytes16){PIXEL(0, 1, 2), PIXEL(3, 4, 5), PIXEL(6, 7, 8), PIXEL(9, 10, 11)});
        memcpy(out, &v, 16);
    }
    for (; count > 0; count--, in += 3, out += 4)
        memcpy(out, (uint8_t[]){in[bgr ? 2 : 0], in[1], in[bgr ? 0 : 2], 0}, 4);
}

/* Each widens, scales and narrows in one pass, two pixels at a time, and returns how many pixels it has written. */
#if defined(__x86_64__)
/* The stores bypass the cache, as those to a DLA's uncached buffer do: only the device reads them. */
__attribute__((target("avx2,f16c"))) static int64_t stream_fp16(const uint8_t *in, __m128i *out, int64_t count,
                                                                const uint32_t *picks, float gain) {
    const __m256i order = _mm256_loadu_si256((const __m256i *)picks);
    for (int64_t i = 0; i < count / 2; i++, in += 6) {
        const __m256i both = _mm256_broadcastq_epi64(_mm_loadl_epi64((const __m128i *)in));
        const __m256 values = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(both, order)) * gain;
        _mm_stream_si128(out + i, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    }
    return count / 2 * 2;
}

static int64_t encode_fp16_pairs(const uint8_t *in, uint16_t *out, int64_t count, const uint32_t *picks, float gain) {
    const int can = __builtin_cpu_supports("avx2") && (uintptr_t)out % 16 == 0; /* F16C is older than AVX2 */
    return can ? stream_fp16(in, (__m128i *)out, count, picks, gain) : 0;
}
#elif defined(__aarch64__)
static int64_t encode_fp16_pairs(const uint8_t *in, uint16_t *out, int64_t count, const uint32_t *picks, float gain) {
    const uint8x16_t first = vld1q_u8((const uint8_t *)picks), second = vld1q_u8((const uint8_t *)(picks + 4));
    for (int64_t i = 0; i < count / 2; i++, in += 6) {
        const uint8x16_t both = vld1q_u8(in);
        const float32x4_t low = vcvtq_f32_u32(vreinterpretq_u32_u8(vqtbl1q_u8(both, first))) * gain;
        const float32x4_t high = vcvtq_f32_u32(vreinterpretq_u32_u8(vqtbl1q_u8(both, second))) * gain;
        vst1q_u16(out + 8 * i, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(low), high)));
    }
    return count / 2 * 2;
}
#else
#define encode_fp16_pairs(...) 0
#endif

static void encode_fp16(const uint8_t *restrict in, uint16_t *restrict out, int64_t count, int64_t bgr, float gain) {
    const uint32_t red = bgr ? 2 : 0, blue = 2 - red, byte = 0xffffff00, none = ~0u; /* an index of 255 picks a zero */
    const uint32_t picks[8] = {byte + red, byte + 1, byte + blue, none, byte + red + 3, byte + 4, byte + blue + 3, none};
    const float biased = gain * 0x1p-112f; /* gives the exponent FP16's bias, so that only rounding is left */
    for (int64_t i = encode_fp16_pairs(in, out, count, picks, gain); i < count; i++)
        for (int lane = 0; lane < 4; lane++) {
            const uint32_t bits = lane < 3 ? bits_of(in[3 * i + (uint8_t)picks[lane]] * biased) : 0;
            out[4 * i + lane] = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
        }
}

VECTORISED void encode_int8(const uint8_t *restrict in, uint8_t *restrict out, int64_t count, float gain) {
    for (int64_t i = 0; i < count; i++) {
        int32_t value = in[i] * gain + 0.5f;
        out[i] = value < 127 ? value : 127;
    }
}

static void look_up(const uint8_t *restrict in, void *restrict out, int64_t count, int64_t fp16,
                    const uint64_t (*tables)[256]) {
    for (int64_t i = 0; i < count; i++, in += 4) {
        const uint64_t word = tables[0][in[0]] | tables[1][in[1]] | tables[2][in[2]];
        if (fp16) ((uint64_t *)out)[i] = word;
        else ((uint32_t *)out)[i] = word;
    }
}

VECTORISED void swap_outer_channels(const uint8_t *restrict in, uint8_t *restrict out, int64_t count) {
    for (int64_t i = 0; i < 3 * count; i += 3) out[i] = in[i + 2], out[i + 1] = in[i + 1], out[i + 2] = in[i];
}

VECTORISED void encode_fp32(const uint32_t *restrict in, float *restrict out, int64_t count, int channel, float gain) {
    for (int64_t i = 0; i < count; i++) out[i] = (int32_t)(in[i] >> 8 * channel & 255) * gain; /* little-endian */
}

/* The input is never read, and each of its rows is one sequential run of stores. `scratch` has 12 bytes a pixel. */
static void write_row(const Input *input, int64_t y, const uint8_t *row, int64_t bgr, uint8_t *scratch) {
    const int64_t width = input->width, fp16 = input->encoding == FP16_HWC4;
    uint8_t *out = input->memory + y * input->pitch, *lanes = scratch + 8 * width;
    if (input->encoding == BYTES) {
        if (bgr) swap_outer_channels(row, out, width);
        else memcpy(out, row, 3 * width);
        return;
    }
    if (fp16 && !input->tables) {
        encode_fp16(row, (uint16_t *)out, width, bgr, input->gain);
        return;
    }
    spread(row, lanes, width, bgr);
    if (input->tables) {
        look_up(lanes, scratch, width, fp16, input->tables);
        memcpy(out, scratch, (fp16 ? 8 : 4) * width); /* uncached memory wants wide stores */
    } else if (input->encoding == INT8_HWC4) {
        encode_int8(lanes, out, 4 * width, input->gain);
    } else {
        for (int channel = 0; channel < 3; channel++, out += input->height * input->pitch)
            encode_fp32((uint32_t *)lanes, (float *)out, width, channel, input->gain);
    }
}

/* Letterboxes the picture, and notes its rows in `input` for the next call. Returns -1 without memory. */
int write_input(Input *input, const Picture *picture) {
    const int64_t width = input->width, top = picture->top, bottom = top + picture->rows;
    uint8_t *scratch = malloc(18 * width + OVERREAD);
    if (!scratch) return -1;
    uint8_t *border = scratch + 12 * width, *bordered = border + 3 * width;
    memset(border, BORDER_GREY, 6 * width + OVERREAD);
    for (int64_t y = 0; y < input->height; y++) {
        if (top <= y && y < bottom) {
            const uint8_t *row = picture->pixels + (y - top) * 3 * picture->columns;
            if (picture->columns < width || (bottom - 1 - y) * 3 * width < OVERREAD) {
                memcpy(bordered + 3 * picture->left, row, 3 * picture->columns);
                row = bordered;
            }
            write_row(input, y, row, picture->bgr, scratch);
        } else if (input->picture_top <= y && y < input->picture_bottom) {
            write_row(input, y, border, 0, scratch);
        }
    }
#ifdef __x86_64__
    _mm_sfence();
#endif
    input->picture_top = top, input->picture_bottom = bottom;
    free(scratch);
    return 0;
}
