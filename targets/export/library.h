/* What exported libraries have in common, whatever their target. */
#include <stdint.h>

#define OPKILN_PUBLIC __attribute__((visibility("default")))

/* Declares `name`, an array in `section` that holds the contents of `file`. */
#define OPKILN_EMBED(name, file, section)            \
  __asm__(".pushsection " section "\n.balign 64\n"   \
          #name ": .incbin \"" file "\"\n.popsection"); \
  extern const char name[] __attribute__((visibility("hidden")))

/* Declares `name`, a pointer to the contents of `file`. They lie beyond all code and data, which
   must stay within 2 GB of each other. */
#define OPKILN_EMBED_FAR(name, file)                                       \
  __asm__(".pushsection .lrodata,\"a\"\n.balign 64\n"                      \
          #name "_bytes: .incbin \"" file "\"\n.popsection\n"              \
          ".pushsection .data.rel.ro,\"aw\"\n.balign 8\n"                  \
          #name ": .quad " #name "_bytes\n.popsection");                   \
  extern const char *const name __attribute__((visibility("hidden")))

struct opkiln_argument {
  const void *data;
  int64_t elements, element_bytes;
};

/* The operators of a formula. They saturate, so a size that overflows is refused as too large. */
static inline int64_t opkiln_add(int64_t a, int64_t b) {
  int64_t sum;
  return __builtin_add_overflow(a, b, &sum) ? (a < 0 ? -INT64_MAX : INT64_MAX) : sum;
}
static inline int64_t opkiln_mul(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? ((a ^ b) < 0 ? -INT64_MAX : INT64_MAX) : product;
}
static inline int64_t opkiln_mod(int64_t a, int64_t b) {
  int64_t rest = b && b != -1 ? a % b : 0;
  return rest && (rest ^ b) < 0 ? rest + b : rest;
}
static inline int64_t opkiln_div(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return opkiln_mul(a, b);
  return a / b - (a % b && (a ^ b) < 0);
}
static inline int64_t opkiln_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t opkiln_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t opkiln_at_least(int64_t a, int64_t b) { return a >= b; }
static inline int64_t opkiln_equal(int64_t a, int64_t b) { return a == b; }
static inline int64_t opkiln_select(int64_t c, int64_t a, int64_t b) { return c ? a : b; }

static int opkiln_check_arguments(const struct opkiln_argument *all, int count, int inputs) {
  for (int i = 0; i < count; i++)
    if (all[i].elements > OPKILN_MAX_ELEMENTS) return OPKILN_BAD_DIMENSION;
  for (int i = 0; i < count; i++) {
    if (all[i].elements == 0) continue;
    uintptr_t start = (uintptr_t)all[i].data, end = start + all[i].elements * all[i].element_bytes;
    if (!start) return OPKILN_NULL_POINTER;
    if (start % all[i].element_bytes) return OPKILN_MISALIGNED;
    for (int j = 0; i >= inputs && j < i; j++) {
      uintptr_t other = (uintptr_t)all[j].data, size = all[j].elements * all[j].element_bytes;
      if (size && other < end && start < other + size) return OPKILN_OVERLAP;
    }
  }
  return 0;
}
