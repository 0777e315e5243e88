/* The kernels are the hot cases of pre- and post-processing. Their callers check every size, and the NumPy code that
 * they replace defines what comes out. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Every aarch64 CPU has NEON. On x86 the loader picks a version for the CPU that it finds. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED static __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED static
#endif

typedef uint8_t Bytes16 __attribute__((vector_size(16)));

static inline uint32_t bits_of(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
static inline float float_of(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
static inline float lesser(float a, float b) { return a < b ? a : b; }
static inline float greater(float a, float b) { return a > b ? a : b; }
static inline uint8_t clamp_byte(int32_t value) { return value < 0 ? 0 : value > 255 ? 255 : value; }
static inline int64_t fewer(int64_t a, int64_t b) { return a < b ? a : b; }
