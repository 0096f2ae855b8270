/* Written by opkiln.
 *
 * Every array is dense, row-major (the last axis is contiguous) and aligned to its element's size.
 * float16 and bfloat16 are passed as their bits, and bool as a byte that is 0 or 1. An output may
 * overlap no other array. The functions may be called from several threads at once. */
#ifndef OPKILN_scores_H
#define OPKILN_scores_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Returns 0, or a code that scores_error explains.
 *
 *   a    input, float32, shape (n, 4)
 *   out  output, float32, shape (n, 3)
 *   n    a run-time dimension
 */
int scores(const float *a, float *out, int64_t n);

/* What a code from scores means. The string is static. */
const char *scores_error(int code);

/* Returns 0, or a code that pool_error explains.
 *
 *   x    input, float32, shape (1, 1, w)
 *   out  output, float32, shape (1, 1, floor(w / 2))
 *   w    a run-time dimension
 */
int pool(const float *x, float *out, int64_t w);

/* What a code from pool means. The string is static. */
const char *pool_error(int code);

#ifdef __cplusplus
}
#endif

#endif
