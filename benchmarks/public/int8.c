// A linear layer in 8-bit integers, and attention over 16-bit keys and values, for x86 with AVX2. See int8.py.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>

enum { BLOCK = 64, STEPS = BLOCK / 4, PANEL = 16, ROWS = 5, ROWS_AT_ONCE = 100, HEAD = 64 };

// Multiplies each block by a Hadamard matrix in place, and gives the least scale that keeps it within both limits.
void rotate(__m256_u *blocks, float *scales, int count, int largest, int longest) {
    for (int block = 0; block < count; block++, blocks += 8) {
        __m256 x[8], squares = {0}, most = {0};
        for (int i = 0; i < 8; i++) {
            x[i] = blocks[i] / 8;
            x[i] = _mm256_permute_ps(x[i], 0xb1) + x[i] * (__m256){1, -1, 1, -1, 1, -1, 1, -1};
            x[i] = _mm256_permute_ps(x[i], 0x4e) + x[i] * (__m256){1, 1, -1, -1, 1, 1, -1, -1};
            x[i] = _mm256_permute2f128_ps(x[i], x[i], 1) + x[i] * (__m256){1, 1, 1, 1, -1, -1, -1, -1};
        }
#pragma GCC unroll 3
        for (int bit = 1; bit < 8; bit *= 2)
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++)
                if (!(i & bit)) {
                    __m256 difference = x[i] - x[i + bit];
                    x[i] += x[i + bit], x[i + bit] = difference;
                }
        for (int i = 0; i < 8; i++) blocks[i] = x[i], squares += x[i] * x[i], most = _mm256_max_ps(most, x[i] * x[i]);
        // The products of a block go to two sums, two at a time.
        float peak = 1e-24f, halves[2] = {0};
        for (int i = 0; i < 8; i++) peak = fmaxf(peak, most[i]), halves[i / 2 % 2] += squares[i];
        scales[block] = sqrtf(fmaxf(peak / (largest * largest), fmaxf(halves[0], halves[1]) / (longest * longest)));
    }
}

// A panel is 16 outputs. Each of its blocks is 2 vectors that cancel the inputs' offset, then 2 for each 4 inputs.
static inline __attribute__((always_inline)) void
tile(int rows, const uint8_t *inputs, const float *scales, const __m256i *panel, int width, __m256 sums[][2],
     const char *ahead, int stride) {
    for (int block = 0; block < width / BLOCK; block++, inputs += BLOCK, panel += 2 + 2 * STEPS) {
        __m256i part[ROWS][2];
        for (int r = 0; r < rows; r++) part[r][0] = panel[0], part[r][1] = panel[1];
#pragma GCC unroll 16
        for (int step = 0; step < STEPS; step++) {
            _mm_prefetch(ahead += stride, _MM_HINT_T1);
            for (int r = 0; r < rows; r++) {
                __m256i four = _mm256_set1_epi32(((const int32_t *)(inputs + r * width))[step]);
                for (int c = 0; c < 2; c++) {
                    part[r][c] = _mm256_add_epi16(part[r][c], _mm256_maddubs_epi16(four, panel[2 + 2 * step + c]));
                    __asm__("" : "+x"(part[r][c]));  // Else the compiler reorders the sums, and runs out of registers.
                }
            }
        }
        for (int r = 0; r < rows; r++)
            for (int c = 0; c < 2; c++)
                sums[r][c] += _mm256_cvtepi32_ps(_mm256_madd_epi16(part[r][c], _mm256_set1_epi16(1))) *
                              scales[r * (width / BLOCK) + block];
    }
}

void linear(const uint8_t *inputs, const float *scales, const __m256i *weights, float *out, int count, int width,
            int outputs) {
    const long size = width / BLOCK * (2 + 2 * STEPS);
    for (int first = 0; first < count; first += ROWS_AT_ONCE) {
        const int end = count < first + ROWS_AT_ONCE ? count : first + ROWS_AT_ONCE, tiles = (end - first - 1) / ROWS + 1;
        for (int p = 0; p < outputs / PANEL; p++)
            for (int row = first; row < end; row += ROWS) {
                const int rows = end - row < ROWS ? end - row : ROWS, stride = (67 + tiles) / tiles;
                const __m256i *panel = weights + p * size;
                // Each tile fetches its share of the next panel, so that memory is read while the sums go on.
                const char *ahead = (const char *)(panel + size + size * ((row - first) / ROWS) / tiles);
                __m256 sums[ROWS][2] = {0};
#define TILE(n) case n: tile(n, inputs + row * width, scales + row * width / BLOCK, panel, width, sums, ahead, stride); break
                switch (rows) { TILE(1); TILE(2); TILE(3); TILE(4); TILE(5); }
                for (int r = 0; r < rows; r++)
                    for (int c = 0; c < 2; c++)
                        _mm256_storeu_ps(out + (long)(row + r) * outputs + p * PANEL + 8 * c, sums[r][c]);
            }
    }
}

#define EIGHT(store, slot, i) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(store + (long)(slot) * HEAD) + i))
#define SOON(store, t) _mm_prefetch(store + (long)path[t + 8] * HEAD, _MM_HINT_T0), \
                       _mm_prefetch(store + (long)path[t + 8] * HEAD + 32, _MM_HINT_T0)

// Each row looks at `lengths[row]` slots, which are listed in `paths` from `starts[row]`.
void attend(const __m256_u *queries, const uint16_t *all_keys, const uint16_t *all_values, const int *paths,
            const int *starts, const int *lengths, __m256_u *out, int count, int heads, int key_heads, int slots) {
    for (int each = 0; each < heads * count; each++, queries += HEAD / 8, out += HEAD / 8) {
        const long own = (long)(each / count * key_heads / heads) * slots * HEAD;
        const uint16_t *keys = all_keys + own, *values = all_values + own;
        const int *path = paths + starts[each % count], length = lengths[each % count];
        float weights[length], largest = -1e30f, total = 0;
        for (int t = 0; t < length; t++) {
            __m256 dot = {0};
            SOON(keys, t);
            for (int i = 0; i < HEAD / 8; i++) dot += queries[i] * EIGHT(keys, path[t], i);
            __m128 half = _mm256_castps256_ps128(dot) + _mm256_extractf128_ps(dot, 1);
            half += _mm_movehl_ps(half, half);
            weights[t] = half[0] + half[1];
        }
        for (int t = 0; t < length; t++) largest = fmaxf(largest, weights[t]);
        for (int t = 0; t < length; t++) total += weights[t] = expf(fmaxf(weights[t] - largest, -50));
        __m256 sum[HEAD / 8] = {0};
        for (int t = 0; t < length; t++) {
            SOON(values, t);
            for (int i = 0; i < HEAD / 8; i++) sum[i] += weights[t] * EIGHT(values, path[t], i);
        }
        for (int i = 0; i < HEAD / 8; i++) out[i] = sum[i] / total;
    }
}
