/* Calls two exported libraries as a C program would. Prints the line of a check that fails. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "liblookup.h"
#include "libtwice.h"

#define CHECK(condition)                            \
  if (!(condition)) {                               \
    fprintf(stderr, "line %d failed\n", __LINE__); \
    exit(1);                                        \
  }

static void *look_up(void *size) {
  int64_t n = *(int64_t *)size;
  int64_t *indices = (int64_t *)malloc(n * sizeof *indices);
  float *out = (float *)malloc(n * sizeof *out);
  for (int64_t i = 0; i < n; i++) indices[i] = i % 16;
  for (int round = 0; round < 5; round++) {
    CHECK(lookup(indices, out, n) == 0);
    for (int64_t i = 0; i < n; i++) CHECK(out[n - 1 - i] == 2 * (i % 16));
  }
  free(indices);
  free(out);
  return NULL;
}

static int says(int code, const char *words) { return code && strstr(lookup_error(code), words); }

int main(void) {
  int64_t sizes[] = {2, 1000, 4097, 20001};
  pthread_t threads[4];
  for (int i = 0; i < 4; i++) CHECK(pthread_create(&threads[i], NULL, look_up, &sizes[i]) == 0);
  for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);

  float x[17], y[17], z[17];
  for (int i = 0; i < 17; i++) x[i] = (float)i;
  CHECK(twice(x + 1, y + 1, 1) == 0 && twice_more(y + 1, z, 1) == 0);
  for (int i = 0; i < 16; i++) CHECK(z[i] == 4 * (i + 1));
  CHECK(twice(NULL, NULL, 0) == 0);
  CHECK(twice(x, x + 1, 1) == 6);

  int64_t indices[] = {3, 1 << 30};
  CHECK(says(lookup(NULL, y, 2), "null"));
  CHECK(says(lookup(indices, y, -2), "negative"));
  CHECK(says(lookup(indices, y, INT64_MAX), "too large"));
  CHECK(says(lookup(indices, y, 1), "two indices or more"));
  CHECK(says(lookup(indices, (float *)((char *)y + 1), 2), "aligned"));
  CHECK(says(lookup(indices, y, 2), "indices holds"));
  CHECK(says(12345, "unknown"));
  /* Arrays that are never touched, as no workspace for them can be had. */
  CHECK(says(lookup(indices, (float *)((uintptr_t)1 << 62), (int64_t)1 << 56), "allocated"));

  pid_t child = fork();
  if (child == 0) {
    look_up(&sizes[3]);
    exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  return 0;
}
