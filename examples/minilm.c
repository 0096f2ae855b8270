/* Prints the embedding of a sentence, given the ids of its tokens. minilm.py builds and runs it. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "libminilm.h"

int main(int argc, char **argv) {
  int length = argc - 1;
  if (length < 1) return fprintf(stderr, "usage: %s ID...\n", argv[0]), 1;
  int64_t ids[length], mask[length], types[length];
  for (int i = 0; i < length; i++) ids[i] = atoll(argv[i + 1]), mask[i] = 1, types[i] = 0;
  float *states = malloc(sizeof(float) * length * WIDTH);
  int code = minilm(ids, mask, types, states, 1, length);
  if (code) return fprintf(stderr, "%s\n", minilm_error(code)), 1;

  /* The embedding is the direction of the mean of the tokens' states. */
  double sums[WIDTH] = {0}, squares = 0;
  for (int i = 0; i < length * WIDTH; i++) sums[i % WIDTH] += states[i];
  for (int j = 0; j < WIDTH; j++) squares += sums[j] * sums[j];
  for (int j = 0; j < WIDTH; j++) printf("%.8f\n", sums[j] / sqrt(squares));
  free(states);
}
