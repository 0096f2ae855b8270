/* Reads one normalised 3x224x224 image from stdin and writes its 1000 logits to stdout. */
#include <stdio.h>

#include "libresnet18.h"

static float image[3 * 224 * 224], logits[1000];

int main(void) {
  if (fread(image, sizeof image, 1, stdin) != 1) {
    fprintf(stderr, "expected %zu bytes of float32 pixels\n", sizeof image);
    return 1;
  }
  int code = resnet18(image, logits);
  if (code != 0) {
    fprintf(stderr, "%s\n", resnet18_error(code));
    return 1;
  }
  return fwrite(logits, sizeof logits, 1, stdout) != 1;
}
